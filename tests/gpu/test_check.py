"""The verdicts and the report of ``make gpu-check``."""

import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from modcap.config.options import parse_options
from modcap.config.stages import resolve

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "tools" / "gpu_check.py")))


def test_the_report_has_the_cause_of_each_check_that_did_not_pass(tmp_path):
    now = time.monotonic()
    programs = [
        ("fine", "print('all is well')", now + 600),
        ("broken", "raise SystemExit('no kernel image')", now + 600),
        ("late", "", now),
    ]
    outcomes = [tool.run(tool.Check(name, ["-c", code]), tmp_path, deadline) for name, code, deadline in programs]
    outcomes.append(tool.run(tool.Check("stuck", ["-c", "while True: pass"]), tmp_path, time.monotonic() + 0.5))
    assert [outcome.result for outcome in outcomes] == ["passed", "failed", "not run", "stopped"]
    text = tool.report("A GPU", outcomes, 1, small=False)
    assert "1 of 4 checks passed" in text
    assert "    no kernel image" in text
    assert "all is well" not in text


def test_a_skipped_test_or_a_poor_score_fails_on_a_gpu(tmp_path):
    (results := tmp_path / "results.xml").write_text("<s><testcase/><testcase><skipped/></testcase></s>")
    assert tool.judge_tests(results, may_skip=False) == (False, "1 passed, 1 skipped.")
    (tmp_path / "metrics.json").write_text('{"test": {"CIDEr": 1.2}}')
    assert [tool.judge_demo(tmp_path, least).passed for least in (1, 3)] == [True, False]


def test_the_a2c_demos_differ_from_the_shipped_one_only_by_an_fp32_detector(tmp_path):
    *_, flag, option = tool.demo("a2c", "bf16", "cuda", tmp_path, small=False).arguments
    assert flag == "--cfg-options"
    stages = resolve("demo/a2c", parse_options([option]) | {"precision": "bf16"}).in_order()
    assert [stage.config["task"] for stage in stages if stage.config["precision"] != "bf16"] == ["detector"]


def test_another_file_is_not_taken_for_the_report(tmp_path, monkeypatch):
    (notes := tmp_path / "notes.md").write_text("Mine")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--device", "cpu", "--report", str(notes)])
    with pytest.raises(SystemExit, match="no report of this check"):
        tool.main()
    assert notes.read_text() == "Mine"
