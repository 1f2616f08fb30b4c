"""An ONNX export prints modcap's captions where there is no torch, and a model that it cannot hold is refused."""

import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from torch import nn

import modcap
from modcap.models import Decoder, State
from modcap.registry import DECODERS, ENCODER_BLOCKS

script = pytest.importorskip("modcap.exporting.caption", reason="needs the onnx extra")

FORMATS = Path(__file__).parents[1] / "formats"


class Gate(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.mix = nn.Conv2d(dim, dim, 3, padding="same", groups=dim)

    def forward(self, x, height, width):
        return x * self.mix(x.mT.reshape(len(x), -1, height, width)).flatten(2).mT.sigmoid()


class Branching(Gate):
    def forward(self, x, height, width):
        return x if x.sum() > 0 else -x


class Looping(Gate):
    def forward(self, x, height, width):
        return torch.stack([image.sigmoid() for image in x])


class Noisy(Gate):
    def forward(self, x, height, width):
        return x + torch.randn_like(x)


class Counting(Decoder):
    """It counts its steps in a plain number, which a graph would hold as a constant."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, vocab_size)

    def forward(self, visual, tokens):
        return self.embedding(tokens) * torch.arange(tokens.shape[1])[:, None]

    def start(self, visual):
        return State(None, 0)

    def step(self, state, token):
        return self.embedding(token) * state.own, State(None, state.own + 1)


@pytest.fixture(autouse=True)
def _plugins(monkeypatch):
    blocks = {block.__name__: block for block in (Gate, Branching, Looping, Noisy)}
    monkeypatch.setattr(ENCODER_BLOCKS, "_module_dict", {**ENCODER_BLOCKS.parts(), **blocks})
    monkeypatch.setattr(DECODERS, "_module_dict", {**DECODERS.parts(), "Counting": Counting})


@pytest.fixture
def bare_python(tmp_path):
    """Runs Python with nothing but its own library and the packages of an export's requirements.txt."""

    def run(folder, *arguments):
        if not (packages := tmp_path / "packages").exists():
            packages.mkdir()
            for name in re.findall(r"^\w+", (folder / "requirements.txt").read_text(), re.MULTILINE):
                for top in {file.parts[0] for file in distribution(name).files} - {".."}:
                    (packages / top).symlink_to(distribution(name).locate_file(top))
        command = [sys.executable, "-S", *map(str, arguments)]
        return subprocess.run(command, cwd=folder, env={"PYTHONPATH": str(packages)}, capture_output=True, text=True)

    return run


def test_both_papers_models_and_a_plugins_block_run_without_torch(random_model, photos, bare_python, cli, tmp_path):
    block = {"type": "Parallel", "branches": [{"type": "PMSA"}, {"type": "CMSA"}]}
    members = [
        {"dim": 8, "encoder": {"num_layers": 1, "block": block}, "decoder": {"type": "SemanticTransformer"}},
        {"dim": 8, "encoder": {"num_layers": 1, "block": {"type": "Gate"}}, "decoder": {"type": "AttentionLSTM"}},
    ]
    ensemble = {"type": "Ensemble", "members": members}
    model = random_model(ensemble | dict.fromkeys(["dim", "encoder", "decoder"]), {"length_penalty": 1.0})
    cli("export", model, "--format", "onnx", "--output", folder := tmp_path / "out")

    assert "No module named 'torch'" in bare_python(folder, "-c", "import torch").stderr
    expected = cli("caption", model, photos[0].parent, "--device", "cpu").out
    assert len({line.partition("\t")[2] for line in expected.splitlines()}) > 3
    for size in (1, 3, 16):
        ran = bare_python(folder, "caption.py", photos[0].parent, "--batch-size", size)
        assert (ran.stdout, ran.stderr, ran.returncode) == (expected, "", 0)

    ran = bare_python(folder, "caption.py", "missing.png", photos[0], "tokens.json")
    assert (ran.stdout, ran.returncode) == (expected.splitlines(keepends=True)[0], 1)
    assert [line.split(": ")[1] for line in ran.stderr.splitlines()] == ["missing.png", "tokens.json"]
    here = str(Path(modcap.__file__).parent).encode()
    assert [file.name for file in folder.iterdir() if here in file.read_bytes()] == []


def test_a_vlm_keeps_its_int8_graphs_its_resolution_and_its_learned_prompt(untraced, tuned, photos, tmp_path):
    options = {"model.backbone.int8_image_size": 24, "model.decoder.learned_tokens": 5}
    model = tuned("idefics3", options, {"max_length": 3, "min_length": 2, "one_sentence": True, "no_repeat_ngram": 1})
    captioner, said = modcap.Captioner.load(model, precision="int8"), set()
    for prompt in (None, "Two boats?"):
        expected = [each.text for each in captioner.caption(photos[:3], prompt=prompt)]
        exported = script.Captioner(modcap.export(model, output=tmp_path / "out", precision="int8", prompt=prompt))
        assert exported.caption(photos[:3]) == expected
        assert exported.caption(photos[1:2]) == expected[1:2]
        said.update(expected)
    assert len(said) > 2
    assert exported.read(photos[0]).shape == (3, 24, 24)


@pytest.mark.parametrize("search", [{}, {"search": {"type": "Retrieval", "max_length": 8}}])
def test_the_closed_form_model_chooses_the_same_captions(untraced, scenes, tmp_path, search):
    options = {"model.backbone": {"type": "Patches"}, "metrics": ["CIDEr"]} | search
    options["dataset"] = {"type": "GeneratedScenes", "num_images": 61, "size": 64}
    run = modcap.train("instant/custom", options=options, work_dir=tmp_path / "run", device="cpu")
    images = [record.image for record in scenes.val + scenes.test]
    expected = [each.text for each in modcap.Captioner.load(run.model, device="cpu").caption(images)]
    assert len(set(expected)) > 2
    assert script.Captioner(modcap.export(run.folder, output=tmp_path / "out")).caption(images) == expected


def test_another_search_is_named(untraced, random_model, cli, tmp_path):
    said = cli("export", random_model(search={"type": "Consensus"}), "--output", tmp_path / "out").err
    assert "own search is Consensus" in said
    assert "--search BeamSearch" in said


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        ("Branching", r"(?s)data-dependent.*test_onnx_folder.py, line \d+: return x if"),
        ("Looping", "as a loop over the batch does"),
    ],
)
def test_a_block_that_torch_cannot_export_is_refused_with_its_fault(random_model, tmp_path, block, reason):
    model = random_model({"encoder": {"num_layers": 1, "block": {"type": block}}})
    with pytest.raises(modcap.ModcapError, match=reason):
        modcap.export(model, output=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"encoder": {"num_layers": 1, "block": {"type": "Noisy"}}}, "start.onnx computes something else"),
        ({"backbone": {"type": "OwnReading"}}, "OwnReading, reads images in a way of its own"),
        ({"decoder": {"type": "Counting"}}, "a step of its Counting changes more"),
        ({"regions": {"type": "Patches"}}, "reads a detector's regions"),
        (FORMATS / "v1" / "project" / "runs" / "neighbours", "neighbours vote"),
    ],
)
def test_a_model_that_cannot_be_exported_is_refused_with_the_reason(untraced, random_model, tmp_path, model, reason):
    with pytest.raises(modcap.ModcapError, match=reason):
        modcap.export(model if isinstance(model, Path) else random_model(model), output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
