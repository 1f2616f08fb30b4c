"""Parquet files as rows, and the images that the ``datasets`` library embeds in them as files."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image

from modcap.data.annotations.rows import EmbeddedImage, Row
from modcap.errors import DataError, require
from modcap.utils.cache import cache_entry, making
from modcap.utils.files import atomic

_BATCH_ROWS = 64  # Few, as each may hold an image.


def parquet_rows(path: Path, with_images: bool) -> Iterator[Row]:
    """Rows are read as they are asked for, so that the file may be larger than memory."""
    require("parquet", f"reading {path}")
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as source:
        try:
            file = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            classes = _class_names(file.schema_arrow.metadata or {})
            entries = (entry for batch in file.iter_batches(_BATCH_ROWS) for entry in batch.to_pylist())
            for number, entry in enumerate(entries, 1):
                for column in classes.keys() & entry.keys():
                    entry[column] = classes[column].get(entry[column])
                yield Row(f"row {number}", [(name, _cell(value, with_images)) for name, value in entry.items()])
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise DataError(f"{path} is damaged, or is not Parquet: {error}") from error


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """``datasets`` stores a class as a number, and the names in the file's metadata."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _cell(value: Any, with_images: bool) -> Any:
    match value:
        case {"bytes": bytes() as content} | (bytes() as content):
            digest = hashlib.sha256(content).hexdigest()[:16]
            name = value.get("path") if isinstance(value, dict) else None
            return EmbeddedImage(name or digest, digest, content if with_images else None)
        case {"bytes": None, "path": name}:
            return name
        case list():
            return [_cell(item, with_images) for item in value]
    return value


def unpacked(image: EmbeddedImage, name: str) -> Path:
    """The image as a file in the cache, in a folder named for its bytes. It is written if it has content."""
    # The table must not choose the folder, or a name that a file system refuses.
    name = re.sub(r'[\x00-\x1f<>:"|?*]', "_", PureWindowsPath(name).name).strip(". ")[-60:] or image.digest
    file = cache_entry("embedded", image.digest) / name
    if image.content is None:
        return file
    if not file.suffix:
        with suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(image.content)) as picture:
            file = file.with_suffix(f".{picture.format}".lower())
    if not file.exists():
        with making(file), atomic(file) as partial:
            partial.write_bytes(image.content)
    return file
