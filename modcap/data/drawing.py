"""Drawing the generated scenes."""

import cmath
import math
import random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

GROUNDS = {
    "meadow": (84, 132, 66),
    "desert": (196, 168, 122),
    "sea": (34, 84, 124),
    "tarmac": (112, 114, 118),
}
COLOURS = {"red": (208, 52, 44), "white": (242, 242, 238), "yellow": (244, 208, 40), "black": (26, 26, 30)}


def _mirrored(*half: complex) -> list[complex]:
    return [*half, *(point.conjugate() for point in reversed(half))]


def _circle(radius: float) -> list[complex]:
    return [cmath.rect(radius, step * math.tau / 24) for step in range(24)]


# Each object's outline and a shaded detail, inside the unit circle.
SHAPES = {
    "house": (_mirrored(0.8 + 0.58j, -0.8 + 0.58j), [0.8, 0.8 + 0.58j, -0.8 + 0.58j, -0.8]),
    "tank": (_circle(0.8), _circle(0.3)),
    "boat": (_mirrored(1, 0.4 + 0.4j, -0.9 + 0.36j), _mirrored(0.15 + 0.2j, -0.55 + 0.2j)),
    "plane": (
        _mirrored(
            1,
            0.75 + 0.16j,
            0.35 + 0.16j,
            -0.15 + 0.98j,
            -0.35 + 0.93j,
            -0.15 + 0.16j,
            -0.6 + 0.13j,
            -0.9 + 0.42j,
        ),
        _mirrored(0.8 + 0.08j, 0.6 + 0.1j),
    ),
}
_OVERSAMPLING = 2


class Placement(NamedTuple):
    """An object's centre and radius in fractions of the picture, and its heading in degrees."""

    x: float
    y: float
    radius: float
    angle: float


def draw_scene(
    rng: random.Random, size: int, ground: str, kind: str, colour: str, placements: list[Placement]
) -> tuple[Image.Image, list[list[float]]]:
    """The picture, and each object's box as left, top, width and height in pixels."""
    side = size * _OVERSAMPLING
    picture = _ground(rng, side, ground)
    pen = ImageDraw.Draw(picture, "RGBA")
    boxes = []
    for place in placements:
        centre, turn = complex(place.x, place.y), cmath.rect(place.radius, math.radians(place.angle))
        outline, detail = ([(centre + point * turn) * side for point in shape] for shape in SHAPES[kind])
        shadow = [point + complex(side, side) / 70 for point in outline]
        for points, fill in (
            (shadow, (0, 0, 0, 70)),
            (outline, COLOURS[colour]),
            (detail, (110, 110, 110, 80)),
        ):
            pen.polygon([(point.real, point.imag) for point in points], fill=fill)
        corners = np.array([(point.real, point.imag) for point in outline]) / _OVERSAMPLING
        boxes.append(np.concatenate([corners.min(0), np.ptp(corners, axis=0)]).round(2).tolist())
    return picture.reduce(_OVERSAMPLING), boxes


def _ground(rng: random.Random, side: int, ground: str) -> Image.Image:
    noise = np.random.default_rng(rng.getrandbits(32))
    shade = np.zeros((side, side))
    for cells, strength in ((4, 9), (32, 5)):
        patches = Image.fromarray(noise.normal(0, strength, (cells, cells)).astype(np.float32))
        shade += np.asarray(patches.resize((side, side), Image.Resampling.BICUBIC))
    picture = Image.fromarray((shade[..., None] + GROUNDS[ground]).clip(0, 255).astype(np.uint8))
    if ground != "sea":
        road = [(0, rng.uniform(0, side)), (side, rng.uniform(0, side))]
        ImageDraw.Draw(picture, "RGBA").line(
            road, fill=(70, 66, 62, 110), width=side // (6 if ground == "tarmac" else 24)
        )
    return picture
