"""Check modcap on a GPU with no download, and write one report. docs/gpu.md describes it.

python tools/gpu_check.py [--device cpu] [--report FILE] [--seconds 450]

It times modcap on generated inputs, and then runs the CUDA tests and both demos in each precision side by side. On a
CPU it rehearses all that at a reduced size. The checkout need not be installed.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PRECISIONS = ("fp32", "bf16", "fp16")
_TIMINGS = "Timings"
_LIBRARIES = ("torch", "torchvision", "transformers", "peft", "timm", "mmdet")
_TITLE = "# modcap's GPU check"
_LOG_LINES = 80
# On the generated scenes, the commonest caption scores 0.98 whatever the image.
_LEAST_CIDER = 3.0
_POLICY = "prerequisites.policy."
_DETECTOR = f"{_POLICY}prerequisites.detector."
# Each demo's stages that have more than one epoch, as the start of their options.
_STAGES = {
    "pcsftr": ["", "prerequisites.scene."],
    "a2c": ["", "prerequisites.reward.", _POLICY, f"{_POLICY}prerequisites.scene.", _DETECTOR],
}
# This runs in a process of its own, so that a broken driver or library gives a message.
_DESCRIBE = """
import sys, mmengine, peft, pytest, modcap.engine.train
from modcap.errors import require
from modcap.utils.devices import hardware, pick_device
require("det", "the check")
print(hardware(pick_device(sys.argv[1])))
"""


class Verdict(NamedTuple):
    passed: bool
    detail: str


@dataclass(frozen=True)
class Check:
    """A command for this Python, and the function that judges its work once it has ended well."""

    name: str
    arguments: Sequence[str | Path]
    judge: Callable[[], Verdict] = lambda: Verdict(True, "")


class Outcome(NamedTuple):
    name: str
    result: str
    seconds: float
    detail: str
    out: str
    err: str


def run(check: Check, scratch: Path, deadline: float) -> Outcome:
    """Run a check with no network and no cache but the scratch folder's, and stop it at the ``deadline``."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    own |= {"MODCAP_CACHE": str(scratch / "cache"), "MODCAP_DATA": str(scratch / "data")}
    started, detail = time.monotonic(), ""
    if started >= deadline:
        return Outcome(check.name, "not run", 0, "No time was left.", "", "")
    # Files, as a loader process that outlives a stopped check would hold a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            command = [sys.executable, *map(str, check.arguments)]
            limit = deadline - started
            status = subprocess.run(command, cwd=ROOT, env=os.environ | own, stdout=out, stderr=err, timeout=limit)
        except subprocess.TimeoutExpired:
            result, detail = "stopped", "Its time ran out."
        else:
            passed, detail = Verdict(False, f"Exit status {status.returncode}.") if status.returncode else check.judge()
            result = "passed" if passed else "failed"
        out.seek(0)
        err.seek(0)
        printed = [file.read().decode(errors="replace").strip() for file in (out, err)]
    outcome = Outcome(check.name, result, time.monotonic() - started, detail, *printed)
    print(f"{outcome.name}: {result} in {outcome.seconds:.0f} s. {detail}", file=sys.stderr, flush=True)
    return outcome


def timings(device: str, small: bool) -> Check:
    size = ["--small", "--rounds", "1"] if small else ["--rounds", "3"]
    return Check(_TIMINGS, [ROOT / "benchmarks" / "speed_generated.py", "--device", device, *size])


def cuda_tests(scratch: Path, small: bool) -> list[Check]:
    """Give a check for each test folder that has CUDA tests. Other files may import extras that are not installed."""
    marked = [path for path in (ROOT / "tests").rglob("*.py") if "mark.cuda" in path.read_text(encoding="utf-8")]
    checks = []
    for folder in sorted({path.parent for path in marked}):
        own = sorted(path for path in marked if path.parent == folder)
        files = [folder] if folder / "conftest.py" in own else own
        results, temporary = scratch / f"{folder.name}.xml", scratch / f"tests-{folder.name}"
        flags = ["-m", "cuda", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
        arguments = ["-m", "pytest", *map(str, files), *flags, f"--junitxml={results}", f"--basetemp={temporary}"]
        checks.append(Check(f"CUDA tests in tests/{folder.name}", arguments, partial(judge_tests, results, small)))
    return checks


def judge_tests(results: Path, may_skip: bool) -> Verdict:
    """On a GPU, a test that was skipped has shown nothing, and so fails the check."""
    cases = list(ElementTree.parse(results).iter("testcase"))
    skipped = sum(case.find("skipped") is not None for case in cases)
    return Verdict(may_skip or not skipped, f"{len(cases) - skipped} passed, {skipped} skipped.")


def demo(name: str, precision: str, device: str, scratch: Path, small: bool) -> Check:
    # The three runs share one detector, to save time. Each runs it in its own precision.
    options = [f"{_DETECTOR}precision=fp32"] if name == "a2c" else []
    if small:
        options += ["dataset.num_images=20", "dataset.size=64"]
        options += [f"{stage}train_cfg.max_epochs=1" for stage in _STAGES[name]]
    folder = scratch / f"{name}-{precision}"
    flags = ["--device", device, "--precision", precision, *(["--cfg-options", *options] if options else [])]
    arguments = ["-m", "modcap", "train", f"demo/{name}", "--work-dir", str(folder), *flags]
    return Check(f"demo/{name} in {precision}", arguments, partial(judge_demo, folder, 0 if small else _LEAST_CIDER))


def judge_demo(folder: Path, least_cider: float) -> Verdict:
    cider = json.loads((folder / "metrics.json").read_bytes())["test"]["CIDEr"]
    if cider >= least_cider:
        return Verdict(True, f"Test CIDEr {100 * cider:.1f}.")
    return Verdict(False, f"Test CIDEr {100 * cider:.1f}, where {100 * least_cider:.0f} is the least.")


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def report(hardware: str, outcomes: Sequence[Outcome], seconds: float, small: bool) -> str:
    """Write the outcomes as Markdown, with the end of the output of each that did not pass."""
    failures = [outcome for outcome in outcomes if outcome.result != "passed"]
    lines = [_TITLE, "", f"{hardware}. {versions()}.", ""]
    lines += [f"**{len(outcomes) - len(failures)} of {len(outcomes)} checks passed,** in {seconds:.0f} s.", ""]
    if small:
        lines += ["This is a rehearsal on a CPU, at a reduced size. Its scores and timings mean nothing.", ""]
    lines += ["| Check | Result | Seconds | |", "|---|---|---:|---|"]
    lines += [f"| {own.name} | {own.result} | {own.seconds:.0f} | {own.detail} |" for own in outcomes]
    for outcome in outcomes:
        if outcome.name == _TIMINGS:
            table = [line for line in outcome.out.splitlines() if line.startswith("|")]
            lines += ["", f"## {_TIMINGS}", "", *table]
    for outcome in failures:
        ends = [line for text in (outcome.out, outcome.err) for line in text.splitlines()[-_LOG_LINES:]]
        lines += ["", f"## {outcome.name}: {outcome.result}", "", *(f"    {line}" for line in ends)]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "runs" / "gpu-check.md")
    parser.add_argument("--seconds", type=float, default=450, help="Whatever runs after this long is stopped.")
    options = parser.parse_args()
    if options.report.exists() and not (options.report.is_file() and _is_report(options.report)):
        sys.exit(f"error: {options.report} is there already, and is no report of this check. Name another file.")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    small, started = options.device == "cpu", time.monotonic()
    deadline = started + options.seconds

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        machine = run(Check("The device and the libraries", ["-c", _DESCRIBE, options.device]), scratch, deadline)
        if machine.result != "passed":
            cause = (machine.err or machine.detail).splitlines()[-1]
            sys.exit(f"error: the check cannot start: {cause}\ndocs/gpu.md says what it needs.")
        # The timings have the device to themselves, for at most a third of the time.
        timed = run(timings(options.device, small), scratch, min(deadline, time.monotonic() + options.seconds / 3))
        checks = [demo(name, each, options.device, scratch, small) for name in ("a2c", "pcsftr") for each in PRECISIONS]
        checks += cuda_tests(scratch, small)
        with ThreadPoolExecutor(1 if small else os.cpu_count()) as pool:
            outcomes = [timed, *pool.map(partial(run, scratch=scratch, deadline=deadline), checks)]

    text = report(machine.out.splitlines()[-1], outcomes, time.monotonic() - started, small)
    options.report.write_text(text, encoding="utf-8")
    print(f"{text}\nThe report is {options.report}")
    sys.exit(any(outcome.result != "passed" for outcome in outcomes))


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_TITLE)) == _TITLE.encode()


if __name__ == "__main__":
    main()
