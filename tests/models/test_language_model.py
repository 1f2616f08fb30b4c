"""Pretrained captioners against transformers' own computation."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

from modcap import Captioner, ModcapError, testing
from modcap.data.batches import caption_rows
from modcap.data.images.picture import Picture
from modcap.models import Family, State
from modcap.models.folder import build_model
from modcap.models.pretrained import load_published, pretrained_parts
from modcap.models.vlm.language_model import LoRA
from modcap.objectives.cross_entropy import CrossEntropy
from modcap.registry import VLM_FAMILIES
from modcap.search.beam import BeamSearch
from modcap.structures import Batch
from modcap.text.subwords import Subwords
from modcap.text.vocabulary import END, SPECIAL, before_end

transformers = pytest.importorskip("transformers")

FAMILIES = ["idefics3", "smolvlm", "llava"]
PIXELS = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def vocabulary_of(weights):
    vocabulary = Subwords(str(weights))
    vocabulary.fit([])
    return vocabulary


def ours(weights):
    spec = dict(
        type="CaptionModel",
        backbone=dict(type="VisionTower", weights=str(weights)),
        encoder=dict(type="Identity"),
        decoder=dict(type="LanguageModel", weights=str(weights), prompt="Describe it"),
    )
    model = build_model(spec, vocabulary_of(weights))
    for part in pretrained_parts(model).values():
        load_published(part)
    return model.eval()


def theirs(folder, kind):
    """The model, and its inputs for PIXELS, with the prompt written out here."""
    text = "USER: " + "<image>" * 16 + "\nDescribe it ASSISTANT:"
    pixels = (PIXELS / 255 - 0.4) / 0.3
    if kind != "llava":
        image = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"
        text, pixels = f"<|im_start|>User:{image}Describe it<end_of_utterance>\nAssistant:", pixels[:, None]
    prompt = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))(text).input_ids
    if kind == "llava":
        prompt = [0, *prompt]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, dict(input_ids=torch.tensor([prompt] * len(pixels)), pixel_values=pixels)


class Unruly(BeamSearch):
    """Greedy search with none of our rules on words, which `generate` does not have."""

    def allowed(self, log_probs, words):
        return log_probs if words.shape[1] < self.max_length else super().allowed(log_probs, words)


def in_their_numbers(hypotheses):
    return [[token - len(SPECIAL) for token in before_end(row)] for row in hypotheses.tokens[:, 0].tolist()]


@pytest.mark.parametrize("kind", FAMILIES)
def test_greedy_search_equals_generate_token_for_token(published, kind):
    model, (peer, inputs) = ours(published(kind)), theirs(published(kind), kind)
    beyond = list(range(len(model.decoder.vocabulary) - len(SPECIAL), peer.config.text_config.vocab_size))
    generated = peer.generate(
        **inputs, max_new_tokens=12, do_sample=False, eos_token_id=1, pad_token_id=1, suppress_tokens=beyond
    )
    expected = [[token for token in row if token != 1] for row in generated[:, inputs["input_ids"].shape[1] :].tolist()]
    assert len(set(map(tuple, expected))) == len(PIXELS), "the captions must depend on the image"
    assert in_their_numbers(Unruly(1, max_length=12)(model.decoder, model.backbone(PIXELS))) == expected


@pytest.mark.hub
def test_greedy_search_equals_generate_with_real_weights():
    from matplotlib.cbook import get_sample_data

    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.open(get_sample_data("grace_hopper.jpg"))
    image = image.resize((512, 512))
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False, size={"longest_edge": 512})
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe it"}]}]
    inputs = processor(text=processor.apply_chat_template(chat, add_generation_prompt=True), images=[image])
    peer = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    generated = peer.generate(**inputs.convert_to_tensors("pt"), max_new_tokens=20, do_sample=False)
    expected = generated[0, len(inputs["input_ids"][0]) :].tolist()
    model = ours(name)
    with torch.no_grad():
        visual = model.backbone(model.backbone.read(Picture(image))[None])
    end = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    assert in_their_numbers(Unruly(1, max_length=20)(model.decoder, visual)) == [[t for t in expected if t != end]]


@pytest.mark.parametrize("kind", ["idefics3", "llava"])
def test_the_shared_prefix_gives_the_loss_and_gradients_of_separate_rows(published, kind):
    model, (peer, inputs) = ours(published(kind)), theirs(published(kind), kind)
    vocabulary = model.decoder.vocabulary
    texts = [["two red boats", "A plane.", "A plane."], ["the sea"], ["one", "An aerial view of the desert"]]
    captions = [list(map(vocabulary.encode, own)) for own in texts]
    batch = Batch(torch.arange(3), model.backbone(PIXELS), None, *caption_rows(captions))
    loss = CrossEntropy()(model, batch)["loss_xe"]

    losses = []
    for image, own in enumerate(captions):
        for caption in own:
            targets = torch.tensor([*(token - len(SPECIAL) for token in caption), 1])
            row = torch.cat([inputs["input_ids"][image], targets[:-1]])[None]
            logits = peer(input_ids=row, pixel_values=inputs["pixel_values"][[image]]).logits[0, -len(targets) :]
            losses.append(F.cross_entropy(logits[:, : len(vocabulary) - len(SPECIAL)], targets, reduction="none"))
    expected = torch.cat(losses).mean()
    assert_close(loss, expected)
    gradients = [
        torch.autograd.grad(total, list(layers.parameters()))
        for total, layers in ((loss, model.decoder.network.layers), (expected, peer.get_decoder().layers))
    ]
    assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_attention_is_the_models_own_on_the_image(published):
    model, (peer, inputs) = ours(published("idefics3")), theirs(published("idefics3"), "idefics3")
    peer.set_attn_implementation("eager")
    maps = torch.stack(peer(**inputs, output_attentions=True).attentions).mean(dim=(0, 2))[:, -1]
    on_image = maps[:, inputs["input_ids"][0] == peer.config.image_token_id]
    tokens, _ = caption_rows([[[9, 10]]] * 3)
    assert_close(model.decoder.attention(model.backbone(PIXELS), tokens)[:, 0], F.normalize(on_image, p=1))


def test_a_merged_lora_equals_the_unmerged_one(published):
    pytest.importorskip("peft")
    model, (tokens, _) = ours(published("idefics3")), caption_rows([[[9, 10]]] * 3)
    visual, names = model.backbone(PIXELS), set(model.state_dict())
    plain = model(visual, tokens)
    (lora := LoRA(model.decoder, rank=2)).attach()
    trained = {name: weights for name, weights in model.named_parameters() if weights.requires_grad}
    assert len(trained) == 2 * 7 * 2, "two matrices for each of seven linear layers, in two layers"
    for weights in trained.values():
        torch.nn.init.normal_(weights, std=0.2)
    unmerged = model(visual, tokens)
    lora.merge()
    assert (unmerged - plain).abs().max() > 0.1
    assert_close(model(visual, tokens), unmerged, rtol=1e-3, atol=1e-3)
    assert set(model.state_dict()) == names


def test_a_long_caption_keeps_its_end_token(published):
    model = ours(published("idefics3"))
    caption = model.decoder.vocabulary.encode(" ".join(["Überflüssig"] * 200))
    tokens, weights = caption_rows([[caption]])
    assert (len(caption) > 2000, tokens[0, -1]) == (True, END)
    loss = CrossEntropy()(model, Batch(torch.arange(1), model.backbone(PIXELS[:1]), None, tokens, weights))["loss_xe"]
    (gradient,) = torch.autograd.grad(loss, model.decoder.classifier.weight)
    # Only a token that is a target can have its logit raised, so without its end the caption gives another gradient.
    cut = Batch(torch.arange(1), model.backbone(PIXELS[:1]), None, tokens[:, :-1], weights)
    (without,) = torch.autograd.grad(CrossEntropy()(model, cut)["loss_xe"], model.decoder.classifier.weight)
    assert (gradient - without).norm(dim=1).argmax() == 1


@pytest.mark.parametrize("kind", [*FAMILIES, "llama", "qwen2"])
def test_contracts(published, kind):
    architecture = json.loads((published(kind) / "config.json").read_text())
    spec = dict(type="LanguageModel", weights=None, architecture=architecture)
    testing.check_decoder(spec, regions=kind == "llama", vocabulary=vocabulary_of(published(kind)))
    if kind in FAMILIES:
        testing.check_backbone(spec | dict(type="VisionTower"))


def test_a_plugin_adds_a_family(published, tmp_path, monkeypatch):
    folder = shutil.copytree(published("llava"), tmp_path / "model")
    known = VLM_FAMILIES.parts().copy()
    monkeypatch.setattr(VLM_FAMILIES, "_module_dict", {"idefics3": known["idefics3"]})
    with pytest.raises(ModcapError, match='of type "llava", which is not supported'):
        ours(folder)

    @VLM_FAMILIES.register_module("llava")
    class LastLayer(Family):
        template, end_marker, vision_types = "<image>{prompt}:", "</s>", ("clip_vision_model",)

        def vision_modules(self, model):
            return {"tower": model.model.vision_tower, "projector": model.model.multi_modal_projector}

        def image_tokens(self, modules, config, pixels):
            return modules["projector"](modules["tower"](pixels)[0][:, 1:])

    model = ours(folder)
    assert Unruly(2, max_length=3)(model.decoder, model.backbone(PIXELS)).log_probs.isfinite().all()


def test_keys_that_would_fetch_code_are_dropped_and_other_networks_refused(published, tmp_path):
    folder = shutil.copytree(published("idefics3"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    harmful = dict(attn_implementation="someone/kernel", _attn_implementation="a/b", auto_map={"AutoModel": "a.B"})
    (folder / "config.json").write_text(json.dumps(config | harmful | {"text_config": config["text_config"] | harmful}))
    assert "someone" not in json.dumps(ours(folder).decoder.portable_spec())
    (folder / "config.json").write_text(json.dumps(config | {"text_config": {"model_type": "timm_wrapper"}}))
    with pytest.raises(ModcapError, match=r'language model of .* is of type "timm_wrapper"'):
        ours(folder)


def test_a_state_refuses_a_cache_that_it_cannot_reorder():
    cache = transformers.DynamicCache()
    cache.update(torch.zeros(2, 1, 1, 4), torch.zeros(2, 1, 1, 4), 0)
    with pytest.raises(TypeError, match="DynamicCache cannot be reordered"):
        State(None, cache).select(torch.tensor([1, 0]))


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """Puts a folder into the Hub's cache, as a first use would have, and forbids the network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(name, folder):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)

    return publish


def test_general_captions_offline_and_is_steered(cli, published, on_the_hub, scenes, tmp_path, monkeypatch):
    on_the_hub("HuggingFaceTB/SmolVLM-256M-Instruct", published("idefics3"))
    image, short = scenes.test[0].image, ["--max-length", 3, "--precision", "fp32"]
    said = cli("caption", "general", image, *short).out
    assert cli("caption", "hf:HuggingFaceTB/SmolVLM-256M-Instruct", image, *short).out == said
    assert cli("caption", "general", image, *short, "--prompt", "two red boats").out != said
    assert cli("caption", "general", image, *short, "--prefix", "A view").out.startswith(f"{image}\tA view")
    assert cli("caption", "general", image, *short, "--prefix", "ohwx_style,").out.startswith(f"{image}\tohwx_style,")
    assert "general" in cli("list", "pretrained").out
    assert "Did you mean general" in cli("caption", "genral", image, fails=True).err
    monkeypatch.chdir(tmp_path)
    (tmp_path / "general").mkdir()
    assert "no config.json" in cli("caption", "general", image, fails=True).err, "a folder that exists wins"


def test_a_published_model_folder_opens_and_an_unsupported_model_is_named(on_the_hub, trained, scenes, tmp_path):
    on_the_hub("someone/tiles", trained / "model")
    image = scenes.test[0].image
    assert Captioner.load("hf:someone/tiles").caption(image) == Captioner.load(trained).caption(image)
    with pytest.raises(ModcapError, match="takes no prompt"):
        Captioner.load(trained).caption(image, prompt="Describe it")
    (tmp_path / "blip").mkdir()
    (tmp_path / "blip" / "config.json").write_text('{"model_type": "blip"}')
    on_the_hub("someone/blip", tmp_path / "blip")
    with pytest.raises(ModcapError, match='someone/blip is of type "blip", which is not supported'):
        Captioner.load("hf:someone/blip")
