import json
import shutil
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from modcap.data.images.picture import Picture
from modcap.errors import ConfigError, DataError
from modcap.models.cpu import PackedWeights
from modcap.models.siglip import ImageText, ImageTower, image_text
from modcap.utils.devices import Compute

transformers = pytest.importorskip("transformers")


def test_cosines_are_those_of_the_whole_model(siglip, scenes):
    texts, files = ["Two RED boats", "a plane " * 80, "", "Two RED boats"], [r.image for r in scenes.val[:3]]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=f"{siglip.weights}/tokenizer.json", pad_token="</s>"
    )
    tokens = tokenizer([t.lower() for t in texts], padding="max_length", max_length=64, truncation=True).input_ids
    pixels = torch.stack([pil_to_tensor(Image.open(file).resize((32, 32))) for file in files]) / 127.5 - 1
    whole = transformers.SiglipModel.from_pretrained(siglip.weights)(torch.tensor(tokens), pixels)
    torch.testing.assert_close(siglip.embed_texts(texts), whole.text_embeds, atol=1e-3, rtol=0)
    torch.testing.assert_close(siglip.embed_images(map(Picture, files)), whole.image_embeds, atol=1e-3, rtol=0)


def test_images_are_resized_by_the_processors_own_filter(siglip, scenes, tmp_path):
    """SigLIP 2 resizes bilinearly."""
    folder, file = shutil.copytree(siglip.weights, tmp_path / "model"), scenes.val[0].image
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 32, "resample": 2}))
    tower = image_text(folder).image_tower
    expected = pil_to_tensor(Image.open(file).resize((32, 32), Image.Resampling.BILINEAR))
    assert torch.equal(tower.read(Picture(file)), expected)
    assert tower.portable_spec() != siglip.image_tower.portable_spec(), "their embeddings must be stored apart"


def test_stored_embeddings_are_the_live_ones_and_are_made_once(siglip, scenes, monkeypatch):
    texts, files = ["a boat", "a plane", "a boat"], [record.image for record in scenes.val]
    live = torch.cat([siglip.embed_texts(texts), siglip.embed_images(map(Picture, files))])
    for _ in range(2):
        stored = torch.cat([siglip.stored_texts(texts), siglip.stored_images(files)])
        torch.testing.assert_close(stored, live, atol=1e-3, rtol=0)
        monkeypatch.setattr(ImageTower, "forward", None)
        monkeypatch.setattr(ImageText, "_embed", None)
    assert torch.equal(siglip.stored_texts(["A Boat"]), stored[:1])


def test_it_needs_neither_transformers_nor_a_second_copy_of_its_weights(siglip, scenes, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("transformers.")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "transformers", ModuleType("transformers"))
    monkeypatch.setattr("modcap.models.cpu._LEAST_PACKED", 0)
    monkeypatch.setattr(PackedWeights, "get", lambda *_: pytest.fail("A weight was copied."))
    model = ImageText(siglip.weights, Compute(torch.device("cpu")))
    assert model.embed_texts(["a boat"]).shape == model.embed_images([Picture(scenes.val[0].image)]).shape == (1, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 9}, "lacks weights: text_model.encoder.layers"),
        ({"intermediate_size": 7}, "does not fit its config.json"),
        ({"hidden_act": "relu"}, "activation is gelu_pytorch_tanh, not relu"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(siglip, tmp_path, change, message):
    folder = shutil.copytree(siglip.weights, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"text_config": config["text_config"] | change}))
    with pytest.raises(DataError, match=message):
        image_text(folder).embed_texts(["a boat"])


def test_a_batch_of_several_passes_keeps_its_order(siglip, scenes):
    texts, files = [f"{'a ' * n}boat" for n in range(11)], [record.image for record in scenes.train[:7]]
    alone = [*(siglip.embed_texts([text]) for text in texts), *(siglip.embed_images([Picture(f)]) for f in files)]
    together = [siglip.embed_texts(texts), siglip.embed_images(map(Picture, files))]
    torch.testing.assert_close(torch.cat(together), torch.cat(alone), atol=1e-3, rtol=0)


def test_nothing_gives_no_rows(siglip):
    for method in (siglip.embed_texts, siglip.stored_texts, siglip.embed_images, siglip.stored_images):
        assert method([]).shape == (0, 16)


def test_mistakes_are_named(siglip, published, tmp_path):
    with pytest.raises(ConfigError, match='of type "llama"'):
        image_text(published("llama")).embed_texts(["a boat"])
    (tmp_path / "broken.png").write_text("no image")
    with pytest.raises(DataError, match=r"broken\.png: not an image"):
        siglip.stored_images([tmp_path / "broken.png"])


@pytest.mark.hub
def test_the_published_model_knows_colours():
    model, colours = image_text(), ["red", "green", "blue"]
    images = model.embed_images(Picture(Image.new("RGB", (224, 224), colour)) for colour in colours)
    texts = model.embed_texts([f"A plain {colour} square." for colour in colours])
    assert F.cosine_similarity(images[:, None], texts, dim=-1).argmax(dim=1).tolist() == [0, 1, 2]
