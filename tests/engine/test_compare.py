import json
import shutil
from statistics import mean, stdev

import numpy as np
import pytest

from modcap.engine.compare import compare
from modcap.engine.run_folder import RunFolder
from modcap.metrics.intervals import paired_p_value


def test_seeds_share_a_row_and_datasets_have_their_own_table(cli, tiny, trained, tmp_path):
    variants = {
        "seed1": ["--seed", 1],
        "a_&_b": ["--cfg-options", "model.encoder.num_layers=0"],
        "other": ["--cfg-options", "dataset.seed=1", "init_from.backbone=None"],
    }
    for name, arguments in variants.items():
        cli("train", tiny, "--work-dir", tmp_path / name, *arguments)
    folders = [trained, *(tmp_path / name for name in variants), shutil.copytree(trained, tmp_path / "copy")]

    (_, (both, ablated)), (_, (other,)) = compare(list(map(RunFolder, folders)), "test")
    ciders = [100 * json.loads((folder / "metrics.json").read_text())["test"]["CIDEr"] for folder in folders[:2]]
    assert (both["seeds"], both["CIDEr"]) == ("2", f"{mean(ciders):.1f} ± {stdev(ciders):.1f}")
    assert (both["p vs first"], other["seeds"]) == ("", "1")
    assert 0 < float(ablated["p vs first"]) <= 1
    assert "pcsftr (a_&_b)" in cli("compare", *folders).out
    assert r"| pcsftr (a\_\&\_b) | 1 |" in cli("compare", *folders, "--format", "markdown").out
    assert r"pcsftr (a\_\&\_b) & 1 &" in cli("compare", *folders, "--format", "latex", "--split", "val").out


def test_the_paired_test_sees_a_small_steady_gain_and_no_gain_in_noise():
    noise = np.random.default_rng(0).normal(size=(2, 999))
    assert paired_p_value(noise[0] + 0.01, noise[0]) == pytest.approx(0.002)
    assert paired_p_value(noise[0], noise[0]) == 1
    assert paired_p_value(noise[0], noise[1]) > 0.5
