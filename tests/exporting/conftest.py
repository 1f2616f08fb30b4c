import numpy as np
import pytest
import torch
from PIL import Image

from modcap.config.load import read_shipped
from modcap.models import Backbone
from modcap.models.folder import build_model, save_model
from modcap.models.onnx.runtime import Graph
from modcap.registry import BACKBONES, VOCABULARIES
from modcap.structures import Visual

CAPTIONS = ["Two red boats (old) near St. Paul.", "A boat's mast, and a red plane!", "Two planes. 两 架 飞 机"]


class Patches(Backbone):
    """A backbone that is quick to trace."""

    dim, image_size = 48, 8

    def forward(self, pixels):
        return Visual((pixels / 64 - 2).reshape(len(pixels), 4, self.dim), 2, 2)


class OwnReading(Patches):
    def read(self, picture):
        return super().read(picture).flip(1)


@pytest.fixture(autouse=True)
def _backbones(monkeypatch):
    monkeypatch.setattr(BACKBONES, "_module_dict", {**BACKBONES.parts(), "Patches": Patches, "OwnReading": OwnReading})


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Seven smooth pictures of different shapes."""
    folder = tmp_path_factory.mktemp("photos")
    for number in range(7):
        coarse = np.random.default_rng(number).integers(256, size=(3, 3, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((40 + 9 * number, 64)).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture
def random_model(tmp_path):
    """Gives the folder of a small model. Its large random weights give each image its own caption."""

    def make(model=(), search=(), vocabulary="Words"):
        words = VOCABULARIES.build({"type": vocabulary})
        words.fit(CAPTIONS)
        spec = {"type": "CaptionModel", "dim": 16, "backbone": {"type": "Patches"}, "encoder": {}}
        spec |= {"decoder": {"type": "SemanticTransformer"}} | dict(model)
        spec = {key: value for key, value in spec.items() if value is not None}
        built = build_model(spec, words)
        for name, weight in built.named_parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=(4 if "classifier" in name else 2) / weight[0].numel() ** 0.5)
        config = {"model": spec, "search": {"type": "BeamSearch", "max_length": 8} | dict(search)}
        save_model(tmp_path / "model", built, config, words)
        return tmp_path / "model"

    return make


@pytest.fixture
def untraced(monkeypatch):
    """Has torch run an export's graphs, which spares the seconds that tracing each one takes."""
    pytest.importorskip("onnxruntime")
    from modcap.exporting import caption, graphs, onnx_folder

    traces, real_graph = {}, caption.Graph

    def save(source, file):
        if isinstance(source, Graph):
            graphs.save(source, file)
        else:
            traces[file.name] = source
            file.write_text("a graph")

    def graph(file):
        @torch.no_grad()
        def run(*arrays):
            results = traces[file.name].module(*map(torch.from_numpy, arrays))
            return [result.numpy() for result in graphs.tensors_in(results)]

        return run if file.name in traces else real_graph(file)

    monkeypatch.setattr(onnx_folder, "save", save)
    monkeypatch.setattr(caption, "Graph", graph)


@pytest.fixture
def tuned(published, tmp_path):
    """Gives the folder of a vision-language model whose weights, and any learned prompt, are not the published ones."""

    def make(kind, options=(), search=()):
        config = read_shipped("vlm/custom", {"weights": str(published(kind))} | dict(options))
        vocabulary = VOCABULARIES.build(config["vocabulary"])
        vocabulary.fit([])
        model = build_model(config["model"], vocabulary)
        for part in (model.backbone, model.decoder):
            part.load_pretrained()
        for name, weight in model.named_parameters():
            weight.data += (0.5 if name.endswith("offsets") else 0.05) * torch.randn_like(weight)
        config = {"model": config["model"], "search": {"type": "BeamSearch"} | dict(search)}
        save_model(tmp_path / "model", model, config, vocabulary)
        return tmp_path / "model"

    return make
