"""pycocoevalcap's two Java scorers, with their ways to hang or to write into the install closed off."""

import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.spice import get_stanford_models, spice

from modcap.errors import ConfigError, ModcapError
from modcap.registry import METRICS

Captions = dict[int, list[str]]


def has_java() -> bool:
    """Whether Java starts. macOS has a ``java`` that only says where to get one."""
    try:
        subprocess.run(["java", "-version"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def _need_java(metric: str) -> None:
    if not has_java():
        raise ConfigError(f"{metric} needs Java, and `java -version` fails. Install Java, or drop {metric}.")


@METRICS.register_module()
class METEOR:
    """METEOR 1.5: words matched by stem, synonym and paraphrase. It needs Java."""

    def __init__(self) -> None:
        _need_java("METEOR")

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        meteor = Meteor()
        try:
            return {"METEOR": meteor.compute_score(references, predictions)[0]}
        except (OSError, ValueError) as error:
            raise ModcapError("METEOR's Java process died. It needs 2 GB of memory.") from error
        finally:
            # After an error the scorer still holds its lock, and its destructor would wait for ever.
            if meteor.lock.locked():
                meteor.lock.release()
            with suppress(OSError):
                meteor.meteor_p.stdin.close()


@METRICS.register_module()
class SPICE:
    """SPICE: agreement on objects, attributes and relations. It needs Java and Stanford CoreNLP's jars."""

    def __init__(self) -> None:
        _need_java("SPICE")
        library = Path(get_stanford_models.SPICEDIR, get_stanford_models.SPICELIB)
        if not all((library / f"{get_stanford_models.JAR}{end}.jar").is_file() for end in ("", "-models")):
            raise ConfigError(
                f"SPICE needs CoreNLP's two jars in {library}. Fetch them with: "
                "python -m pycocoevalcap.spice.get_stanford_models"
            )

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        quietly = partial(subprocess.run, check=True, capture_output=True, stdin=subprocess.DEVNULL)
        with (
            tempfile.TemporaryDirectory() as scratch,
            patch.multiple(spice, TEMP_DIR=scratch, CACHE_DIR=scratch, subprocess=SimpleNamespace(check_call=quietly)),
        ):
            try:
                return {"SPICE": float(spice.Spice().compute_score(references, predictions)[0])}
            except subprocess.CalledProcessError as error:
                said = error.stderr.decode(errors="replace").strip()[-500:]
                raise ModcapError(f"SPICE's Java process died: {said}") from error
