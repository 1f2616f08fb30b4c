"""The one rule for whether a command may write to a path that the user names.

It may if the path is new, if modcap wrote the file and nobody has changed it since, or if ``--overwrite`` was given.
It never may if the path is one of the command's inputs, or a file of a model or of a run.
"""

import os
import re
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modcap.errors import ConfigError, DataError
from modcap.utils.files import atomic, cache_dir, content_digest, digest, move_into, read_json, remove

# What a run keeps in its folder. The last five are folders.
_RUN_NAMES = re.compile(
    r"(run|history|split|references|summary|metrics|kept_epochs|predictions(_val|_original_val)?)\.json"
    r"|checkpoint\.pt|report\.html|captions\.jsonl\.gz|model|folds|refit|logs|\.partial-run"
)
# The files of any model, ours or one that transformers saved. Ours also lists its files in its config.json.
_MODEL_NAMES = re.compile(
    r"(\w*config|vocabulary|tokenizer|training_images)\.json|.*\.safetensors(\.index\.json)?|readme\.md"
)


def check_may_write(
    path: Path, flag: str, overwrite: bool, inputs: Iterable[str | Path | None] = (), versions: Container[str] = ()
) -> None:
    """Refuse, before any work, a file that must not or cannot be written.

    Args:
        flag: The flag that names the file, for messages.
        inputs: What the command reads. A folder stands for the files in it that modcap did not write.
        versions: Digests of what modcap wrote there, for a caller that keeps its own record.
    """
    if owner := owner_of(path):
        raise ConfigError(f"{flag} {path} is a file of {owner}. Name another file.")
    if path.exists():
        if not path.is_file():
            raise ConfigError(f"{flag} {path} is no file. Name a file.")
        is_ours = is_unchanged(path, versions)
        for source in (Path(name).expanduser() for name in inputs if name):
            if _is_same_file(path, source) or (not is_ours and path.resolve().is_relative_to(source.resolve())):
                raise ConfigError(f"{flag} {path} is also an input. Name another file.")
        if not (is_ours or overwrite):
            raise ConfigError(
                f"{flag} {path} was not written by modcap, or has been changed since. "
                "Name another file, or add --overwrite to replace it."
            )
        if not os.access(path, os.W_OK):
            raise ConfigError(f"{flag} {path} is read-only. Name another file.")
    check_folder(path.resolve().parent, f"{flag} {path}")


def check_may_fill(folder: Path, names: Collection[str], flag: str, overwrite: bool) -> None:
    """Refuse, before any work, a folder in which files of these ``names`` must not or cannot be written."""
    for place in (folder.resolve(), *folder.resolve().parents):
        if owner := f"the model {place}" if is_model_folder(place) else owner_of(place):
            raise ConfigError(f"{flag} {folder} belongs to {owner}. Name a new folder.")
    check_folder(folder, f"{flag} {folder}")
    for file in (folder / name for name in names):
        # An export that nobody has changed may be replaced, although it is a model.
        if not _has_receipt(file):
            check_may_write(file, flag, overwrite)


def check_folder(folder: Path, what: str) -> None:
    """Refuse a folder that can be neither written nor made."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"{what} cannot be written: {nearest} is no folder that you may write in.")


def is_unchanged(path: Path, versions: Container[str] = ()) -> bool:
    """Tell whether replacing a file loses nobody's work: it is missing, empty, or as modcap wrote it."""
    if not path.exists() or not path.stat().st_size:
        return True
    return content_digest(path) in versions or _has_receipt(path)


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Write a file as ``atomic`` does, and keep its receipt."""
    with atomic(path) as partial:
        yield partial
    keep_receipt(path)


@contextmanager
def output_folder(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Give a temporary folder, whose files move into ``folder`` once all are whole.

    modcap's earlier files of these ``names`` go before any new one comes, so that two versions are never mixed.
    """
    folder = folder.resolve()
    finished = folder / ".new-files" if folder.exists() else folder
    with atomic(finished) as partial:
        partial.mkdir()
        yield partial
        written = [folder / file.name for file in partial.iterdir()]
        if finished != folder:
            remove(finished)
    if finished != folder:
        for file in (folder / name for name in names):
            if file in written or _has_receipt(file):
                remove(file)
        move_into(finished, folder)
    for file in written:
        keep_receipt(file)


def _has_receipt(path: Path) -> bool:
    return path.is_file() and os.path.exists(_receipt(path))  # noqa: PTH110 - Path.exists can raise.


def keep_receipt(path: Path) -> None:
    """Note that modcap wrote the file as it is now, so that a later command may replace it."""
    with suppress(OSError):  # Without a receipt, writing there again needs --overwrite.
        receipt = _receipt(path)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(path: Path) -> Path:
    """Give the path of a file's receipt. It lies in the cache, so that no file is added to the user's folders."""
    return cache_dir() / "receipts" / digest([str(path.resolve()), content_digest(path)])


def owner_of(path: Path) -> str | None:
    """Name the model or the run that has this path, or will have it. Other files may lie beside theirs."""
    for spelling in (path.absolute(), path.resolve()):
        folder, name = spelling.parent, spelling.name
        has_model = (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))
        if has_model and (name in own_model_files(folder) or _MODEL_NAMES.fullmatch(name.lower())):
            return f"the model {folder}"
        if is_run_folder(folder) and _RUN_NAMES.fullmatch(name.lower()):
            return f"the run {folder}"
    return None


def check_work_dir(folder: Path) -> None:
    """Refuse to put a run inside a model's folder, or where another run keeps its own files."""
    for spelling in (folder.absolute(), folder.resolve()):
        for place in (spelling, *spelling.parents):
            if is_model_folder(place):
                raise ConfigError(
                    f"--work-dir {folder} is in the folder of a model, {place}. Name a new folder. "
                    "To go on from that model, pass it as --init-from."
                )
            if is_run_folder(place.parent) and _RUN_NAMES.fullmatch(place.name.lower()):
                raise ConfigError(f"--work-dir {folder} belongs to the run {place.parent}. Name a new folder.")


def is_model_folder(folder: Path) -> bool:
    """Tell whether modcap saved a model in this very folder."""
    return _has_keys(folder / "config.json", {"format_version", "model"})


def own_model_files(folder: Path) -> set[str]:
    """Name the files that modcap put into a model folder. Any other file there is the user's."""
    try:
        listed = read_json(folder / "config.json")["files"]
    except (OSError, DataError, KeyError, TypeError):  # The first format has no list.
        listed = ["model.safetensors", "vocabulary.json"]
    return {"config.json", "README.md", *(Path(str(name)).name for name in listed)}


def is_run_folder(folder: Path) -> bool:
    """Tell whether this is a run's folder. Files in any other are the user's, whatever their names."""
    return _has_keys(folder / "run.json", {"format_version", "name", "config"})


def _has_keys(file: Path, keys: set[str]) -> bool:
    try:
        content = read_json(file)
    except (OSError, DataError):
        return False
    return isinstance(content, dict) and keys <= content.keys()


def _is_same_file(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):  # An input that is missing fails by itself.
        return False
