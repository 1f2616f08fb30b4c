"""Prompt tuning, and the learned prompt that ships."""

import shutil

import pytest
import torch
from torch.testing import assert_close

import modcap
from modcap import Captioner, ModcapError
from modcap.config.load import read_shipped
from modcap.data.batches import caption_rows
from modcap.inference.backends import loading
from modcap.models.folder import ModelFolder
from modcap.models.vlm import learned_prompt
from modcap.models.vlm.learned_prompt import LearnedPrompt
from modcap.structures import Visual

transformers = pytest.importorskip("transformers")

QUICK = {"dataset": {"type": "GeneratedScenes", "num_images": 20, "size": 32}, "metrics": ["CIDEr"]}


@pytest.fixture
def general(published, monkeypatch, tmp_path):
    """Loads a tiny `general`. The prompt that ships is a random one, which was "learned" on its weights."""

    def load(**options):
        tiny = {"weights": str(published("idefics3")), "search.max_length": 6, "search.min_length": 4} | options
        monkeypatch.setitem(loading.SHORT_NAMES, "general", loading.ShortName("Tiny.", tiny))
        return Captioner.load("general", device="cpu", precision="fp32")

    fingerprint = load(**{"model.decoder.learned_prompt": None}).backend.model.decoder.prompt_fingerprint()
    LearnedPrompt(torch.randn(4, 32), fingerprint, "Nobody").save(tmp_path / "prompts" / "general.safetensors")
    monkeypatch.setattr(learned_prompt, "SHIPPED", tmp_path / "prompts")
    return load


def test_general_has_the_learned_prompt_until_another_is_given(general, scenes):
    learned, plain, image = general(), general(**{"model.decoder.learned_prompt": None}), scenes.test[0].image
    assert learned.caption(image) != plain.caption(image)
    assert learned.identity() != plain.identity()
    asked = {"prompt": "Describe it", "min_length": 6}
    assert learned.caption(image, **asked) == plain.caption(image, **asked)


@pytest.mark.parametrize("change", ["weights", "text"])
def test_with_other_weights_or_another_text_the_plain_prompt_is_used(
    general, published, scenes, tmp_path, capsys, change
):
    options = {"model.decoder.prompt": "Describe it"}
    if change == "weights":
        folder = shutil.copytree(published("idefics3"), tmp_path / "weights")
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4] + bytes(4))
        options = {"weights": str(folder)}
    plain, image = general(**options, **{"model.decoder.learned_prompt": None}), scenes.test[0].image
    assert general(**options).caption(image) == plain.caption(image)
    assert capsys.readouterr().err.count("Using the plain prompt.") == 1


def test_tuning_has_the_logits_and_the_gradient_of_one_plain_sequence(general):
    decoder = general().backend.model.decoder
    offsets, visual = decoder.offsets.requires_grad_(True), Visual(torch.randn(1, 4, 32), 2, 2)
    tokens, _ = caption_rows([[[9, 10, 11]]])
    found = decoder(visual, tokens)[0, :-1, 10:]

    peer = transformers.AutoModelForImageTextToText.from_pretrained(decoder.hub_model.weights)
    before, after = decoder._prompt_tokens()
    first, last = (peer.get_input_embeddings()(torch.tensor(own) - 4) for own in (before, [*after, 9, 10, 11]))
    row = torch.cat([first, visual.grid[0], last[:-8], last[-8:-4] + offsets, last[-4:]])
    expected = peer(inputs_embeds=row[None]).logits[0, -4:, 6 : 6 + found.shape[1]]
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    gradients = [torch.autograd.grad(logits.square().mean(), offsets) for logits in (found, expected)]
    assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_prompt_tuning_changes_the_prompt_and_nothing_else(general, published, tmp_path):
    options = QUICK | {"weights": published("idefics3"), "train_cfg.max_epochs": 1, "search.max_length": 4}
    run = modcap.train("vlm/prompt", options=options, precision="fp32", work_dir=tmp_path / "run")
    tuned, start = ModelFolder(run.model).model().state_dict(), general().backend.model.state_dict()
    assert tuned.pop("decoder.offsets").abs().mean() > 0.01
    del start["decoder.offsets"]
    assert_close(tuned, start, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.decoder.learned_tokens": 0}, "needs a LanguageModel with learned_tokens"),
        ({"model.decoder.learned_prompt": "genral"}, "Did you mean general"),
    ],
)
def test_a_mistake_is_named_before_training(published, tmp_path, options, message):
    with pytest.raises(ModcapError, match=message):
        modcap.train("vlm/prompt", options=QUICK | {"weights": published("idefics3")} | options, work_dir=tmp_path)


def test_the_shipped_prompt_is_small_and_credited():
    shipped = LearnedPrompt.shipped(read_shipped("vlm/general", {})["model"]["decoder"]["learned_prompt"])
    assert shipped.offsets.shape == (18, 576)
    assert "CC BY 4.0" in shipped.credit


@pytest.mark.hub
def test_the_shipped_prompt_fits_the_published_weights():
    assert Captioner.load("general", device="cpu", precision="fp32").backend.model.decoder.offsets.any()
