"""The caption command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from modcap.errors import DataError, ModelFolderError, some

if TYPE_CHECKING:
    from modcap.inference.results import Caption


def run_caption(
    model_dir: str,
    images: list[str],
    output: str | None,
    batch_size: int,
    device: str | None,
    confidence: bool,
    show_attention: str | None,
    seed: int | None,
    **decoding: Any,
) -> None:
    from modcap.console import log, track
    from modcap.data.images import find_images
    from modcap.inference.captioner import Captioner
    from modcap.inference.outputs import check_output, one_row_per_caption, write_captions

    if output:
        check_output(Path(output))
    paths = [path for name in images for path in find_images(Path(name))]
    results = Captioner.load(model_dir, device=device)._stream(paths, batch_size, bool(show_attention), seed, decoding)
    rows, failures, figures = [], [], set[str]()
    for result, path in zip(track(results, "Captioning", len(paths)), paths, strict=True):
        if isinstance(result, DataError):
            failures.append(f"- {result}")
            continue
        rows.append({"image": str(path), **_fields(result, confidence)})
        if show_attention:
            _draw(result, path, Path(show_attention), figures)
    if output and rows:
        write_captions(Path(output), rows)
        log(f"Wrote the captions of {len(rows)} images to {output}")
    else:
        for row in one_row_per_caption(rows):
            print(*row.values(), sep="\t")
    if failures:
        raise DataError(f"{len(failures)} of {len(paths)} images have no caption:\n" + some(failures, 100, "\n"))


def _fields(caption: "Caption", confidence: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"caption": caption.text}
    if confidence:
        fields["confidence"] = round(caption.confidence, 4)
    if caption.alternatives:
        fields["alternatives"] = [_fields(other, confidence) for other in caption.alternatives]
    return fields


def _draw(caption: "Caption", image: Path, folder: Path, taken: set[str]) -> None:
    from modcap.data.images import Picture
    from modcap.report.figures import draw_attention

    if caption.attention is None:
        raise ModelFolderError("this model's decoder has no `attention` method, so there is nothing to show.")
    name = image.stem if image.stem not in taken else f"{image.stem}-{len(taken)}"
    taken.add(name)
    draw_attention(folder / f"{name}.attention.png", Picture(image).rgb, caption.text, caption.attention)
