"""Runs METEOR and SPICE, which are Java programs that come with pycocoevalcap.

Its own wrappers can hang, hide what Java said and write into the install, so the jars are run from here. It is
100 MB, and is imported only when they run, so that a machine with no network can do without it.
"""

import gzip
import json
import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from modcap.errors import ConfigError, ModcapError
from modcap.metrics.itemized import Itemized
from modcap.registry import METRICS

Captions = dict[int, list[str]]

STALL_SECONDS = 180  # Java is stopped when it has printed nothing for this long.
# Under a decimal-comma locale, METEOR cannot read the numbers that it wrote.
_ENGLISH = ["-Duser.language=en", "-Duser.country=US", "-Duser.language.format=en", "-Duser.country.format=US"]
_OUT_OF_MEMORY = re.compile("OutOfMemoryError|Could not reserve enough space|insufficient memory")


def has_java() -> bool:
    return _java_version() is not None


@METRICS.register_module()
class METEOR:
    """METEOR 1.5: words matched by stem, synonym and paraphrase. It needs Java."""

    def __init__(self) -> None:
        _require_java("METEOR")

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        requests = [" ||| ".join(["SCORE", *wanted, *predictions[image]]) for image, wanted in references.items()]
        counts = self._ask(requests, "data/paraphrase-en.gz", answers=len(requests))
        with tempfile.TemporaryDirectory() as scratch:
            no_paraphrases = Path(scratch, "empty.gz")  # Adding up the counts needs none, and they are slow to load.
            no_paraphrases.write_bytes(gzip.compress(b""))
            *each, total = self._ask([" ||| ".join(["EVAL", *counts])], str(no_paraphrases), answers=len(counts) + 1)
        return Itemized({"METEOR": list(map(float, each))}, {"METEOR": float(total)})

    def _ask(self, requests: list[str], paraphrases: str, answers: int) -> list[str]:
        """Send METEOR the ``requests``, and give its answers, each a line of numbers."""
        from pycocoevalcap.meteor import meteor

        # Left to find its paraphrases itself, METEOR fails when their path has a space.
        arguments = ["-", "-", "-stdio", "-l", "en", "-norm", "-a", paraphrases]
        jar = Path(meteor.__file__).with_name(meteor.METEOR_JAR)
        printed = _run_jar("METEOR", jar, arguments, gigabytes=2, patience=STALL_SECONDS, text="\n".join(requests))
        numbers = [line for line in printed.splitlines() if re.fullmatch(r"\d[\d.E -]*", line)]
        if len(numbers) != answers:
            raise ModcapError(f"METEOR gave {len(numbers)} of {answers} answers. Java said: {_excerpt(printed)}")
        return numbers


@METRICS.register_module()
class SPICE:
    """SPICE: agreement on objects, attributes and relations. It needs Java 8 to 14 and Stanford CoreNLP's jars."""

    def __init__(self) -> None:
        from pycocoevalcap.spice import get_stanford_models

        version = _require_java("SPICE")
        if version and not 8 <= version <= 14:  # Java 15 dropped the JavaScript engine that writes SPICE's results.
            raise ConfigError(
                f"SPICE needs Java 8 to 14, and `java` is version {version}. "
                "Put such a Java first on PATH, or drop SPICE."
            )
        library = Path(get_stanford_models.SPICEDIR, get_stanford_models.SPICELIB)
        if not all((library / f"{get_stanford_models.JAR}{end}.jar").is_file() for end in ("", "-models")):
            raise ConfigError(
                f"SPICE needs CoreNLP's two jars in {library}. Fetch them with: "
                "python -m pycocoevalcap.spice.get_stanford_models"
            )

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        from pycocoevalcap.spice import spice

        items = [{"image_id": key, "test": predictions[key][0], "refs": wanted} for key, wanted in references.items()]
        # SPICE prints nothing while it parses, so each caption earns it another second.
        patience = STALL_SECONDS + sum(len(wanted) + 1 for wanted in references.values())
        with tempfile.TemporaryDirectory() as scratch:
            given, results = Path(scratch, "captions.json"), Path(scratch, "scores.json")
            given.write_text(json.dumps(items), encoding="ascii")
            arguments = [str(given), "-cache", scratch, "-out", str(results), "-subset", "-silent"]
            jar = Path(spice.__file__).with_name(spice.SPICE_JAR)
            printed = _run_jar("SPICE", jar, arguments, gigabytes=8, patience=patience)
            try:
                scored = json.loads(results.read_bytes())
                scores = {str(item["image_id"]): item["scores"]["All"]["f"] for item in scored}
                return Itemized({"SPICE": [scores[str(key)] or 0 for key in references]})
            except (FileNotFoundError, ValueError, KeyError) as error:
                raise ModcapError(f"SPICE wrote no scores. Java said: {_excerpt(printed)}") from error


def _java_version() -> int | None:
    """Give Java's major version, 0 if it tells none, or ``None`` if it does not start, as macOS's stub does not."""
    try:
        ran = subprocess.run(["java", "-version"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    version = re.search(rb'version "(?:1\.)?(\d+)', ran.stderr + ran.stdout)  # Java 8 is "1.8.0".
    return int(version[1]) if version else 0


def _require_java(metric: str) -> int:
    if (version := _java_version()) is None:
        raise ConfigError(f"{metric} needs Java, and `java -version` fails. Install Java, or drop {metric}.")
    return version


def _run_jar(metric: str, jar: Path, arguments: list[str], gigabytes: int, patience: int, text: str = "") -> str:
    """Run ``jar`` in its folder with ``text`` as its input, and return all that it printed."""
    command = ["java", f"-Xmx{gigabytes}G", *_ENGLISH, "-jar", jar.name, *arguments]
    environment = dict(os.environ)
    if "_JAVA_OPTIONS" in environment:  # It overrides the command line.
        environment["_JAVA_OPTIONS"] = " ".join([environment["_JAVA_OPTIONS"], *_ENGLISH])
    # Files, unlike pipes, never block either side.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output:
        given.write(f"{text}\n".encode())
        given.seek(0)
        with subprocess.Popen(
            command, cwd=jar.parent, env=environment, stdin=given, stdout=output, stderr=subprocess.STDOUT
        ) as process:
            try:
                status = _wait(process, output, patience)
            finally:
                process.kill()
        output.seek(0)
        printed = output.read().decode(errors="replace")
    if status is None:
        raise ModcapError(f"{metric}'s Java process stalled for {patience} s and was stopped. Retry, or drop {metric}.")
    if status and _OUT_OF_MEMORY.search(printed):
        raise ModcapError(f"{metric}'s Java process ran out of memory. It needs {gigabytes} GB.")
    if status < 0:
        raise ModcapError(f"{metric}'s Java process was ended from outside, by signal {-status}.")
    if status:
        raise ModcapError(f"{metric}'s Java process died with status {status}. Java said: {_excerpt(printed)}")
    return printed


def _wait(process: subprocess.Popen[bytes], output: IO[bytes], patience: int) -> int | None:
    """Wait for the exit status, or ``None`` once ``output`` has not grown for ``patience`` seconds."""
    size = silent_seconds = 0
    while silent_seconds < patience:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(timeout=1)
        earlier, size = size, os.fstat(output.fileno()).st_size
        silent_seconds = 0 if size > earlier else silent_seconds + 1
    return None


def _excerpt(printed: str) -> str:
    """Give Java's last lines, without its stack frames, METEOR's numbers and the options that it picked up."""
    noise = re.compile(r"\s+(at |\.\.\.)|\d\S* \d|Picked up ")
    lines = [line for line in printed.splitlines() if line and not noise.match(line)]
    return " ".join(lines[-3:])[:500] or "nothing"
