"""Writes a model folder's README, in the form of the Hugging Face Hub's model cards."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from huggingface_hub import ModelCard, try_to_load_from_cache

from modcap.data.datasets.subset import whole_dataset
from modcap.data.records import Splits
from modcap.metrics.scorers import display_name
from modcap.models.folder import ModelFolder
from modcap.models.outliers import MAX_IMAGES
from modcap.models.regression import REGRESSION_FILE
from modcap.registry import MODELS
from modcap.utils.files import atomic


def write_card(
    folder: ModelFolder,
    name: str,
    config: Mapping[str, Any],
    splits: Splits,
    scores: Mapping[str, Mapping[str, float]],
    notes: Sequence[str],
) -> None:
    """Write what the model started from, what it was trained on, and how it scored.

    The ``notes`` stand under the scores. The card names no file on this machine.
    """
    commits = folder.commits()
    licences = {repository: _licence(repository, commit) for repository, commit in commits.items()}
    header: dict[str, Any] = {"library_name": "modcap", "pipeline_tag": "image-to-text"}
    if commits:
        header["base_model"] = list(commits)
    if len(kinds := set(licences.values())) == 1 and None not in kinds:
        header["license"] = kinds.pop()
    bases = [
        f"- [{repository}](https://huggingface.co/{repository}) at commit `{commit}`. "
        f"Licence: {licences[repository] or 'see its page'}."
        for repository, commit in commits.items()
    ]
    dataset = whole_dataset(config["dataset"])
    data = "Its maker's own dataset" if dataset["type"] == "Custom" else _code(dataset["type"])
    sizes = ", ".join(f"{len(records)} {split}" for split, records in splits.items())
    columns = list(scores["val"])
    table = [["x 100", *map(display_name, columns)], ["---", *["---:" for _ in columns]]]
    table += [[split, *(f"{100 * own[column]:.1f}" for column in columns)] for split, own in scores.items()]
    lines = [
        *("---", yaml.safe_dump(header).strip(), "---", "", "# An image captioner", ""),
        f"Made by modcap with the config {_code(name)}. To use it: `modcap caption THIS_FOLDER photos/`.",
        *("", "## Base models", "", *(bases or ["None from the Hugging Face Hub."])),
        *("", "## Data", "", f"{data}, with {sizes} images. Its terms may also apply to this model."),
        *("", "## What it holds of that data", "", *(f"- {item}" for item in _held_data(folder))),
        *("", "## Scores", "", *(f"| {' | '.join(row)} |" for row in table), ""),
        *(f"{note}\n" for note in notes),
        "Settings were chosen on val, so its scores are optimistic. A base model may have seen these images.\n",
    ]
    with atomic(folder.path / "README.md") as partial:
        partial.write_text("\n".join(lines), encoding="utf-8", errors="replace")


def _held_data(folder: ModelFolder) -> list[str]:
    """Say what anyone who is given the folder can read of the training data."""
    if REGRESSION_FILE in folder.config.get("files", []):
        items = ["**Every training caption, word for word**, and weights that are fitted to its image's features."]
    elif getattr(MODELS.get(folder.config["model"].get("type")), "holds_training_captions", False):
        items = ["**Every training caption, word for word**, and the mean features of its image."]
    else:
        items = ["What it has learned. It may recite a training caption."]
    if folder.outlier_detector():
        items.append(f"The mean features of up to {MAX_IMAGES:,} training images.")
    if (images := folder.training_images()) and images.digests:
        items.append("A hash of each training image, which tells whether a given image was among them.")
    return items


def _licence(repository: str, commit: str) -> str | None:
    """Read the licence from the base model's own card, if that was downloaded with it."""
    card = try_to_load_from_cache(repository, "README.md", revision=commit)
    licence = ModelCard.load(card, ignore_metadata_errors=True).data.get("license") if isinstance(card, str) else None
    return licence if isinstance(licence, str) else None


def _code(text: str) -> str:
    """Quote a user's text as Markdown code, which shows it and does nothing else."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
