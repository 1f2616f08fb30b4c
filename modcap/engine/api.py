"""The arguments of ``modcap.train`` are also the command's flags. It imports torch only when it is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from modcap.errors import ConfigError
from modcap.utils.nested import map_leaves
from modcap.utils.plugins import import_plugin


@dataclass(frozen=True)
class Run:
    """The result of ``modcap.train``.

    Attributes:
        folder: The run's folder, with its predictions and ``report.html``.
        model: The model's folder, which ``Captioner.load`` opens. With folds and no refit, it is the first fold's.
        metrics: Each held-out split's scores, as in ``metrics["val"]["CIDEr"]``. With folds, they are pooled. A dry
            run has none.
        config: The config with its options and defaults.
        stages: Each stage's name in order, with what is done for it: ``"train"``, ``"resume"`` or ``"reuse"``.
        notes: What must be said beside the scores, such as how many test images have a copy in the training split.
        downloads: For a dry run, the address of each file of weights that a real run would download.
    """

    folder: Path
    model: Path
    metrics: dict[str, dict[str, float]]
    config: dict[str, Any]
    stages: list[tuple[str, str]]
    notes: Sequence[str] = ()
    downloads: Sequence[str] = ()


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    images: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    skip_missing: bool = False,
    group_by: str | None = None,
    bands: Sequence[int] | None = None,
    stretch: Sequence[float] | None = None,
    init_from: str | Path | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    work_dir: str | Path | None = None,
    device: str | None = None,
    precision: Literal["fp32", "bf16", "fp16", "int8"] | None = None,
    plugins: Sequence[str | Path] = (),
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    folds: int | None = None,
    refit: bool = False,
) -> Run:
    """Train a config, after those of its prerequisites that are not in the cache, and score the model.

    Args:
        config: A config file, or a shipped config such as ``pcsftr/ucm``.
        data: An annotation file, a folder of class folders or a file of labelled polygons to train on, in place of the
            config's dataset.
        images: The folder of the annotation file's images; by default the file's own folder. For polygons, the raster
            that they lie over.
        columns: The annotation file's column names by role, where they are not recognised: ``image``, ``caption``,
            ``id``, ``split``, ``scene`` and ``group``.
        skip_missing: Leave out the annotated images that are not found.
        group_by: Keep the images that have one value in this column in one split.
        bands: The bands to show as red, green and blue, from 1.
        stretch: The values to show as black and white, in images of more than 8 bits. By default they are fitted.
        init_from: A model to fine-tune. It learns any new words.
        seed: The random seed; by default the config's, which is 0.
        options: Values that override the config's, by dotted keys such as ``train_cfg.max_epochs``.
        work_dir: The run's folder; by default ``runs/CONFIG-seedN``.
        device: Where to train, such as cpu or cuda:1. By default a CUDA GPU if there is one, and else the CPU.
        precision: The number format; by default the config's. 16 bits pay on GPUs, and int8 on CPUs.
        plugins: One-file plugins to import.
        resume: Go on from the last validation. A finished run is left as it is.
        overwrite: Replace the run that the folder holds, once the new one is whole.
        dry_run: Check the config, read the data, and say what would be downloaded and trained. It fetches no weights.
        folds: Cross-validate with this many folds, in place of the dataset's own splits. Every image is tested once.
        refit: After scoring, train the run's model on all the images, to the epoch that validation chose.

    Raises:
        ModcapError: The config or the data has a mistake, or the folder is not free.
    """
    if resume and overwrite:
        raise ConfigError("a run is either resumed or overwritten, not both.")
    if folds is not None and not (isinstance(folds, int) and folds >= 2):
        raise ConfigError(f"--folds takes a whole number from 2, not {folds!r}.")
    from modcap.engine.train import Request, carry_out

    for plugin in plugins:
        import_plugin(plugin)
    columns = {**(columns or {}), **({"group": group_by} if group_by else {})}
    keys = {"randomness.seed": seed, "precision": precision, "rendering.bands": bands, "rendering.stretch": stretch}
    options = (
        _fine_tuning(init_from)
        | _own_data(data, images, columns, skip_missing)
        | map_leaves(_path_as_text, options or {})
        | {key: value for key, value in keys.items() if value is not None}
    )
    return carry_out(Request(config, options, work_dir, device, resume, overwrite, dry_run, folds, refit))


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _own_data(
    data: str | Path | None, images: str | Path | None, columns: Mapping[str, str] | None, skip_missing: bool
) -> dict[str, Any]:
    """Give the options that the arguments about a user's own data stand for."""
    if data is None:
        if images or columns or skip_missing:
            raise ConfigError(
                "--images, --columns, --group-by and --skip-missing describe the file that --data names. Add it."
            )
        return {}
    annotations, folder = (str(Path(name).expanduser().absolute()) if name else None for name in (data, images))
    dataset = {"type": "Custom", "annotations": annotations, "images": folder}
    return {"dataset": dataset | {"columns": dict(columns or {}), "skip_missing": skip_missing}}


def _fine_tuning(folder: str | Path | None) -> dict[str, Any]:
    """Give the options that ``init_from`` stands for."""
    if folder is None:
        return {}
    from modcap.models.folder import ModelFolder

    stored = ModelFolder(folder)
    return {
        "model": stored.architecture(),
        "init_from": {"model": str(stored.path.absolute())},
        "vocabulary.grow": True,
        "rendering": stored.config.get("rendering", {}),
    }
