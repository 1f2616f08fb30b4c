"""Caption images with the model in this folder.

    pip install -r requirements.txt
    python caption.py IMAGE_OR_FOLDER... [--batch-size N]

Or in Python: ``Captioner().caption(["a.jpg", "b.png"])``. settings.json has the preprocessing and the search's limits.

``Captioner`` is the whole procedure. Below it come its parts: the decoders, beam search with its rules, and reading.
"""

import argparse
import io
import json
import re
import string
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

START, END, SPECIAL = 1, 2, 4  # Two tokens, and how many come before the vocabulary's own.
NEVER = -1e4  # The logit of a token that a language model does not have.
TOKENS_PER_WORD, SPARE_TOKENS = 12, 24  # Past this many tokens a caption ends, whatever its words.
WILLING_TO_STOP = 0.02  # From half its allowed length, a sentence ends once a full stop has this probability.
SENTENCE_END = r"[.!?\u3002\uff01\uff1f][\"')\u201d\u2019]*$"
SPEAKABLE = rb"[^\x00-\x1f\x7f][^\x00-\x20\x7f]*"  # No control character, and a space only at the start.
SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif", ".gif", ".bmp", ".jp2", ".heic"}
BITS, BANDS, SUB_IMAGES, GEO_KEYS, NO_DATA = 258, 277, 330, 34735, 42113  # A TIFF's tags.
Arrays = list[np.ndarray]
Source = str | Path | Image.Image | np.ndarray


class Captioner:
    """The model of an exported folder: by default, the one that this file lies in."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.settings = json.loads(Path(folder, "settings.json").read_bytes())
        self.graphs = {name: Graph(Path(folder, f"{name}.onnx")) for name in self.settings["graphs"]}
        if "choose" in self.graphs:  # This model writes nothing. It scores each of its training captions.
            self.candidates = json.loads(Path(folder, "candidates.json").read_bytes())
        else:
            self.rules = Rules(json.loads(Path(folder, "tokens.json").read_bytes()), **self.settings["search"])
            kind = LanguageModel if "layers" in self.graphs else Decoder
            self.decoder = kind(self.graphs, **self.settings["decoder"])

    def caption(self, images: Source | Iterable[Source]) -> list[str]:
        """Caption a file, a PIL image or an array ``(height, width, bands)``; or several of them, as one batch."""
        if isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            images = [images]
        return self.caption_pixels([self.read(image) for image in images])

    def read(self, image: Source) -> np.ndarray:
        """Give an image as the backbone takes it: bytes ``(3, side, side)``."""
        rgb = to_rgb(image, **self.settings["rendering"])
        return np.asarray(resize(rgb, **self.settings["resizing"])).transpose(2, 0, 1)

    def caption_pixels(self, pixels: Arrays) -> list[str]:
        """Caption a batch of what ``read`` gives."""
        if not pixels:
            return []
        features = self.features(np.stack(pixels))
        if "choose" in self.graphs:
            (scores,) = self.graphs["choose"](features)
            return [self.candidates[best] for best in scores.argmax(axis=1)]
        return [self.rules.text(tokens) for tokens in self.beam_search(features)]

    def features(self, pixels: np.ndarray) -> np.ndarray:
        """Run the backbone. In int8, its large networks are graphs of their own, which take one image at a time."""
        towers = [graph for name, graph in self.graphs.items() if name.startswith("tower")]
        seen = [np.concatenate([tower(image[None])[0] for image in pixels]) for tower in towers]
        return self.graphs["backbone"](pixels, *seen)[0]

    def beam_search(self, features: np.ndarray) -> list[list[int]]:
        """Give each image's best tokens. An image leaves the batch as soon as its search is done."""
        beams = searching = [Beam(self.rules) for _ in features]
        shared, own = self.decoder.start(features)
        tokens = np.full((len(features), 1), START, np.int64)
        while True:
            log_probs, own = self.decoder.step(tokens, shared, own)
            parents = np.array([beam.advance(rows) for beam, rows in zip(searching, log_probs, strict=True)])
            stay = np.flatnonzero([not beam.is_done() for beam in searching])
            if not len(stay):
                return [beam.best for beam in beams]
            if len(stay) < len(searching):
                searching = [searching[image] for image in stay]
                shared = [array[stay] for array in shared]
            own = [array[stay[:, None], parents[stay]] for array in own]
            tokens = np.array([[caption[-1] for caption in beam.captions] for beam in searching], np.int64)


class Graph:
    """An ONNX graph on the CPU. It takes arrays by position, and gives a list."""

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # The graphs take turns on the cores.
        slow = ["SkipLayerNormFusion"]
        self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"], disabled_optimizers=slow)
        self.names = [each.name for each in self.session.get_inputs()]

    def __call__(self, *arrays: np.ndarray) -> Arrays:
        return self.session.run(None, dict(zip(self.names, arrays, strict=True)))


@dataclass
class Decoder:
    """A decoder's state is ``shared`` arrays, ``(images, ...)``, and each beam's ``own``, ``(images, beams, ...)``."""

    graphs: dict[str, Graph]
    shared_arrays: int

    def start(self, features: np.ndarray) -> tuple[Arrays, Arrays]:
        state = self.graphs["start"](features)
        return state[: self.shared_arrays], state[self.shared_arrays :]

    def step(self, tokens: np.ndarray, shared: Arrays, own: Arrays) -> tuple[np.ndarray, Arrays]:
        """Read ``tokens``, ``(images, beams)``. Give log-probabilities ``(images, beams, vocabulary)``, and ``own``."""
        log_probs, *own = self.graphs["step"](tokens, *shared, *own)
        return log_probs, own


@dataclass
class LanguageModel:
    """A decoder whose state is each layer's keys and values: the prefix's are shared, and each caption has its own."""

    graphs: dict[str, Graph]
    cache_shape: list[int]  # Layers, key heads and a head's width.
    vocabulary_size: int
    first_token: int  # The prompt's last token stands in for the start token.
    end_markers: list[int]

    def start(self, features: np.ndarray) -> tuple[Arrays, Arrays]:
        (prefix,) = self.graphs["start"](features)  # The embeddings of the image and the prompt.
        images, length, _ = prefix.shape
        layers, heads, width = self.cache_shape
        positions = np.tile(np.arange(length, dtype=np.int64), (images, 1))
        visible = np.tile(np.tri(length) > 0, (images, 1, 1))
        nothing = np.zeros((images, heads, 0, width), np.float32)
        _, _, *shared = self.graphs["layers"](prefix, positions, visible, *[nothing] * 4 * layers)
        return shared, [nothing[:, None]] * 2 * layers

    def step(self, tokens: np.ndarray, shared: Arrays, own: Arrays) -> tuple[np.ndarray, Arrays]:
        """An image's beams are one sequence, in which each sees the prefix and its own tokens."""
        images, beams, heads, length, width = own[0].shape
        prefix = shared[0].shape[2]
        numbers = np.maximum(np.where(tokens == START, self.first_token, tokens) - SPECIAL, 0)
        embeddings = self.graphs["embedding"](numbers.ravel())[0].reshape(images, beams, -1)
        positions = np.full_like(tokens, prefix + length)
        visible = np.hstack([np.ones((beams, prefix)), np.eye(beams).repeat(length, axis=1), np.eye(beams)]) > 0
        earlier = [array.swapaxes(1, 2).reshape(images, heads, beams * length, width) for array in own]
        cache = []
        for first in range(0, len(shared), 2):  # Each layer takes the prefix's keys and values, then the captions'.
            cache += shared[first : first + 2] + earlier[first : first + 2]
        hidden, _, *new = self.graphs["layers"](embeddings, positions, np.tile(visible, (images, 1, 1)), *cache)
        own = [np.concatenate([a, b.swapaxes(1, 2)[:, :, :, None]], axis=3) for a, b in zip(own, new, strict=True)]
        return self.log_probs(hidden.reshape(images * beams, -1)).reshape(images, beams, -1), own

    def log_probs(self, hidden: np.ndarray) -> np.ndarray:
        """Give ``(rows, vocabulary)``, in which the model's end markers have become the end token."""
        logits = self.graphs["classifier"](hidden[None])[0][0]
        logits = np.pad(logits, ((0, 0), (SPECIAL, 0)), constant_values=NEVER)[:, : self.vocabulary_size]
        logits[:, END] = log_sum_exp(logits[:, self.end_markers])
        logits[:, self.end_markers] = NEVER
        return logits - log_sum_exp(logits)[:, None]


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    highest = values.max(axis=-1)
    return highest + np.log(np.exp(values - highest[..., None]).sum(axis=-1))


class Beam:
    """One image's likeliest unfinished captions with their log-probabilities, and its best finished one."""

    def __init__(self, rules: "Rules") -> None:
        self.rules = rules
        self.captions: list[list[int]] = [[]]
        self.totals = np.zeros(1, np.float32)
        self.best: list[int] = []
        self.best_rank = -np.inf

    def advance(self, log_probs: np.ndarray) -> list[int]:
        """Add a token, by ``log_probs``, ``(beams, vocabulary)``. Give the caption that each new one continues."""
        size = self.rules.beam_size
        scores = np.stack(list(map(self.rules.allowed, log_probs, self.captions))) + self.totals[:, None]
        count = min(size + len(self.captions), scores.size)  # Each caption ends in one way only.
        top = np.argpartition(-scores, count - 1, axis=None)[:count]
        choices = [divmod(int(each), scores.shape[1]) for each in top[np.argsort(-scores.flat[top])]]
        for parent, token in choices[:size]:
            if token == END:
                self.finish(self.captions[parent], scores[parent, END])
        live = [(parent, token) for parent, token in choices if token != END][:size]
        self.captions = [[*self.captions[parent], token] for parent, token in live]
        self.totals = np.array([scores[choice] for choice in live])
        return [parent for parent, _ in live]

    def finish(self, caption: list[int], total: float) -> None:
        rank = total / (len(self.rules.words(caption)) + 1) ** self.rules.length_penalty
        if rank > self.best_rank:
            self.best, self.best_rank = caption, rank

    def is_done(self) -> bool:
        """Tell whether no caption can beat the best any more. Greedy search stops at its first end token."""
        reach = self.totals[0] / (self.rules.max_length + 1) ** self.rules.length_penalty
        return not reach > self.best_rank or (self.rules.beam_size == 1 and self.best_rank > -np.inf)


@dataclass
class Rules:
    """Says how tokens make words, and which token may come next. Lengths count words.

    ``tokens`` has each token's UTF-8 bytes as a string of one character for each byte. A word begins with its space.
    """

    tokens: list[str]
    subwords: bool
    beam_size: int
    length_penalty: float
    min_length: int
    max_length: int
    no_repeat_ngram: int
    one_sentence: bool
    abbreviations: str
    prefix: str
    prefix_tokens: list[int]

    def __post_init__(self) -> None:
        self.pieces = pieces = [token.encode("latin-1") for token in self.tokens]
        self.has_space = np.array([piece[:1] == b" " for piece in pieces])
        # Kana and Chinese characters have no spaces between them, so each is a word.
        self.begins_word = self.has_space | [b"\xe3" <= piece[:1] < b"\xea" for piece in pieces]
        self.unspeakable = np.array([not re.fullmatch(SPEAKABLE, piece) for piece in pieces])
        self.is_full_stop = np.array([piece in (b".", b" .") for piece in pieces])
        self.spelling = defaultdict(list)  # The tokens for a bare text, by whether they begin a word.
        for token, piece in enumerate(pieces):
            self.spelling[self.bare(piece), bool(self.begins_word[token])].append(token)

    def bare(self, word: bytes) -> bytes:
        return word.translate(None, f" {string.punctuation}".encode()).lower() if self.subwords else word

    def words(self, tokens: list[int]) -> list[bytes]:
        words: list[bytes] = []
        for place, token in enumerate(tokens):
            if not words or (self.begins_word[token] and self.pieces[tokens[place - 1]] != b" "):
                words.append(b"")
            words[-1] += self.pieces[token]
        return words

    def text(self, tokens: list[int]) -> str:
        text = b"".join(self.words(tokens)).decode(errors="ignore")
        if self.prefix_tokens:  # A prefix comes back as it was typed.
            return self.prefix + text.rstrip().removeprefix(b"".join(self.words(self.prefix_tokens)).decode())
        if self.one_sentence and tokens and self.words(tokens)[0].decode(errors="ignore").islower():
            return text.strip()[:1].upper() + text.strip()[1:]
        return text.strip()

    def allowed(self, log_probs: np.ndarray, tokens: list[int]) -> np.ndarray:
        """Give ``log_probs``, ``(vocabulary,)``, with ``-inf`` for each token that may not follow ``tokens``."""
        if len(tokens) < len(self.prefix_tokens):
            return only(self.prefix_tokens[len(tokens)], log_probs)
        if len(tokens) == TOKENS_PER_WORD * self.max_length + SPARE_TOKENS:
            return only(END, log_probs)
        words = self.words(tokens)
        after_a_space = bool(tokens) and self.pieces[tokens[-1]] == b" "
        one_too_many = self.begins_word & (len(words) >= self.max_length)
        forbidden = self.unspeakable | (self.has_space if after_a_space else one_too_many)
        forbidden[END] = after_a_space or len(words) < self.min_length
        if self.no_repeat_ngram:
            forbidden[list(self._repeats([self.bare(word) for word in words]))] = True
        scores = np.where(forbidden, -np.inf, log_probs)
        if self.one_sentence and self.subwords:
            self._end_with_the_sentence(scores, log_probs, words)
        return scores

    def _repeats(self, words: list[bytes]) -> Iterator[int]:
        """Yield the tokens that would repeat a run of words, as a new word or by finishing the last."""
        for word in self._followers(words):
            yield from self.spelling[word, True]
        for word in self._followers(words[:-1]):
            if word.startswith(words[-1]) and word != words[-1]:
                yield from self.spelling[word.removeprefix(words[-1]), False]
                if not words[-1]:  # After a space alone, a sign of a script without spaces continues the word too.
                    yield from self.spelling[word, True]

    def _followers(self, words: list[bytes]) -> set[bytes]:
        """Find the words that have already followed the last few. Punctuation alone is no word."""
        words, n = [word for word in words if word], self.no_repeat_ngram - 1
        return {words[end] for end in range(n, len(words)) if words[end - n : end] == words[len(words) - n :]}

    def _end_with_the_sentence(self, scores: np.ndarray, log_probs: np.ndarray, words: list[bytes]) -> None:
        """End after the first sentence. Keep a short one open, and close a long one where the model is willing to."""
        if len(words) < self.min_length:
            scores[self.is_full_stop] = -np.inf
        if scores[END] == -np.inf:
            return
        last = words[-1].decode(errors="ignore").lower()
        lateness = 2 * len(words) / self.max_length - 1  # It is 0 at half the allowed length, and 1 at all of it.
        abbreviation = rf"(?<![^\W_])(?<!\w[-_/'\u2019])(?:{self.abbreviations}|[a-z])\.(?![a-z])"
        if re.search(SENTENCE_END, last) and not re.search(abbreviation, last):
            scores[self.has_space] = -np.inf  # Starting another sentence is one more way to end this one.
            scores[END] = log_sum_exp(log_probs[self.has_space | self.unspeakable])
        elif lateness >= 0:
            is_willing = scores[self.is_full_stop].max(initial=-np.inf) > (1 + 2 * lateness) * np.log(WILLING_TO_STOP)
            if is_willing or lateness == 1:
                scores[~self.is_full_stop] = -np.inf


def only(token: int, log_probs: np.ndarray) -> np.ndarray:
    return np.where(np.arange(len(log_probs)) == token, log_probs, -np.inf)


def to_rgb(source: Source, bands: list[int] | None, stretch: list[float] | None) -> Image.Image:
    """Show an image as the model's training images were shown. An array's masked values are black."""
    values = source if isinstance(source, np.ndarray) else decode(source, bands)
    values = np.atleast_3d(values)
    has_the_bands = values.shape[2] >= max(bands) if bands else values.shape[2] in (1, 3)
    if not has_the_bands:
        raise ValueError(f"it has {values.shape[2]} bands, and the model reads the bands {bands or [1, 2, 3]}")
    if bands:
        values = values[..., np.subtract(bands, 1)]
    pixels, is_empty = np.ma.getdata(values), np.ma.getmaskarray(values).all(axis=2, keepdims=True)
    if pixels.dtype != np.uint8:
        if not stretch:
            raise ValueError("it has more than 8 bits, and settings.json has no stretch for that")
        low, high = stretch
        scaled = (pixels.astype(np.float32) - low) * (255 / (high - low))
        pixels = np.nan_to_num(scaled, posinf=0).clip(0, 255).round().astype(np.uint8)
    shown = np.where(is_empty, np.uint8(0), pixels)
    return Image.fromarray(shown.repeat(3 // shown.shape[2], axis=2))


def decode(source: str | Path | Image.Image, bands: list[int] | None) -> np.ndarray:
    """Give an ordinary picture's pixels: upright, in sRGB, and with a ground behind whatever is transparent."""
    if not isinstance(source, Image.Image):
        with Image.open(source) as file:
            if file.width * file.height > 64_000_000:  # A huge JPEG is decoded at a lower resolution.
                file.draft(None, (file.width // 4, file.height // 4))
            return decode(file, bands)
    tags = getattr(source, "tag_v2", {})
    is_deep = source.mode[0] in "IF" or max(tags.get(BITS, [8])) > 8 or ";16B" in str(getattr(source, "tile", ""))
    has_more_bands = tags.get(BANDS, 1) > (3 if bands or GEO_KEYS in tags else len(source.getbands()))
    if is_deep or has_more_bands or SUB_IMAGES in tags or tags.get(NO_DATA, "0") != "0":
        raise ValueError("Pillow would misread this raster or RAW file. Give Captioner.caption its bands as an array")
    image = ImageOps.exif_transpose(source)
    rgb = in_srgb(image, None if bands else image.info.get("icc_profile"))
    return np.asarray(on_ground(rgb, image.convert("RGBA").getchannel("A")) if image.has_transparency_data else rgb)


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply a colour profile, unless it is damaged, or is sRGB but for rounding."""
    mode = {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    colours = image.convert("RGBA").convert(mode) if image.has_transparency_data else image.convert(mode)
    if profile:
        with suppress(ImageCms.PyCMSError):
            transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
            probe = Image.fromarray(np.mgrid[:256:15, :256:15, :256:15].T.reshape(1, -1, 3).astype("u1")).convert(mode)
            if np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).max() > 2:
                return transform.apply(colours)
    return colours.convert("RGB")


def on_ground(rgb: Image.Image, alpha: Image.Image) -> Image.Image:
    """Lay a transparent picture on white; or on dark grey, where white would hide its outline."""
    colours, opacity = np.asarray(rgb), np.asarray(alpha)
    if not opacity.any():
        raise ValueError("every pixel is transparent")
    clear = np.pad(opacity < 255, 1)
    outline = opacity * (clear[1:-1, 1:-1] | clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:])
    light, dark = colours.min(axis=2) >= 204, colours.max(axis=2) <= 76
    is_light = outline[light].sum() > max(outline.sum() / 4, outline[dark].sum())
    grey = 40 if is_light and opacity[light].sum() > opacity[dark].sum() else 255
    return Image.composite(rgb, Image.new("RGB", rgb.size, (grey, grey, grey)), alpha)


def resize(
    image: Image.Image, side: int, resample: int, shortest_edge: int | None, padding: list[int] | None
) -> Image.Image:
    """Pad an image to a square, if there is a colour for that. Then squash it, or scale it and crop its centre."""
    if padding:
        square = Image.new("RGB", (max(image.size),) * 2, tuple(padding))
        square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
        image = square
    spans = []
    for length in image.size:
        scaled = int(shortest_edge * length / min(image.size)) if shortest_edge else side
        margin = (scaled - side) // 2
        spans.append((margin * length / scaled, (margin + side) * length / scaled))
    (left, right), (top, bottom) = spans
    return image.resize((side, side), resample, (left, top, right, bottom))


def find_images(path: Path) -> list[Path]:
    """List the images anywhere in a folder, hidden ones aside. Any other path is given back as it is."""
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    images = sorted(file for file in visible if file.suffix.lower() in SUFFIXES and not file.is_dir())
    return images or [path]


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print each image's path, a tab and its caption.")
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="by default 8")
    arguments = parser.parse_args()
    if arguments.batch_size < 1:
        parser.error("the batch size must be at least 1.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console or a pipe may lack the letters of a caption.
        sys.stdout.reconfigure(errors="backslashreplace")
    captioner, failures = Captioner(), []
    files = [file for path in arguments.images for file in find_images(path)]
    for first in range(0, len(files), arguments.batch_size):
        batch = []
        for file in files[first : first + arguments.batch_size]:
            try:
                batch.append((file, captioner.read(file)))
            except Exception as error:  # A decoder may raise anything on a damaged file, which costs only that file.
                reason = "it holds no images" if file.is_dir() else getattr(error, "strerror", None) or error
                failures.append(printable(f"error: {file}: {reason}."))
        captions = captioner.caption_pixels([pixels for _, pixels in batch])
        for (file, _), caption in zip(batch, captions, strict=True):
            if caption:
                print(printable(str(file)), printable(caption), sep="\t", flush=True)
            else:
                failures.append(printable(f"error: {file}: the model gave an empty caption."))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
