"""A published model's config, prompt and pixels against those that transformers gives it."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, processors
from torch.testing import assert_close

from modcap import ModcapError
from modcap.data.images.picture import Picture
from modcap.models.backbones.base import normalize
from modcap.models.vlm.hub_model import HubModel
from modcap.models.vlm.language_model import LanguageModel
from modcap.models.vlm.vision_tower import VisionTower
from modcap.registry import BACKBONES
from modcap.structures import Visual
from modcap.text.subwords import Subwords
from modcap.text.vocabulary import END, SPECIAL, START

transformers = pytest.importorskip("transformers")

CHATML = "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' }}{% endfor %}<|im_start|>assistant"


@pytest.fixture
def edited(published, tmp_path):
    """Gives a copy of a tiny model, with these settings in one of its files."""

    def edit(kind, file="config.json", without=(), **settings):
        folder = shutil.copytree(published(kind), tmp_path / kind)
        own = json.loads((folder / file).read_text())
        (folder / file).write_text(json.dumps({key: own[key] for key in own if key not in without} | settings))
        return folder

    return edit


def decoder_of(folder, **options):
    vocabulary = Subwords(str(folder))
    vocabulary.fit([])
    decoder = LanguageModel(vocabulary, str(folder), **options)
    decoder.load_pretrained()
    return decoder.eval()


def photograph(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        {"type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0] * 4, "factor": 1.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_rope_scaling_is_kept_under_its_old_names_and_in_a_stored_model(edited, published, scaling):
    scaling = scaling | ({} if scaling.get("type") == "linear" else {"original_max_position_embeddings": 64})
    folder = edited("llama", without=["rope_parameters"], rope_theta=5000.0, rope_scaling=scaling)
    tokens = torch.arange(40)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    assert not torch.allclose(HubModel(str(published("llama")), None, None).load()(tokens).logits, expected)
    model = HubModel(str(folder), None, None)
    assert_close(model.load()(tokens).logits, expected)
    stored = json.loads(json.dumps(model.architecture))
    assert_close(HubModel(str(folder), None, stored).load()(tokens).logits, expected)


def test_a_null_is_not_replaced_by_the_default(edited):
    model = HubModel(str(edited("qwen2", num_key_value_heads=None)), None, None)
    assert model.config.num_key_value_heads == model.config.num_attention_heads


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_each_of_several_end_tokens_ends_a_caption(edited, file):
    folder = edited("llama", file, eos_token_id=[0, 1])
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    decoder, hidden = decoder_of(folder), torch.randn(3, 32)
    theirs = decoder.classifier(hidden)[:, : len(decoder.vocabulary) - len(SPECIAL)].softmax(dim=1)
    assert_close(decoder._logits(hidden).softmax(dim=1)[:, END], theirs[:, :2].sum(dim=1))
    assert decoder.hub_model.architecture["eos_token_id"] == [0, 1]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", dict(quantization_config={"quant_method": "fp8"}), "is quantised"),
        (
            "qwen2",
            dict(without=["layer_types"], use_sliding_window=True, sliding_window=4, max_window_layers=1),
            "sliding-window",
        ),
        ("llava", dict(vision_feature_select_strategy="full"), "does not read exactly"),
        ("llava", dict(file="chat_template.json", chat_template=CHATML), "does not have the chat template of LLaVA"),
        ("llava", dict(file="chat_template.json", chat_template="A chat. USER: ASSISTANT:"), "does not have the chat"),
        ("llava", dict(file="chat_template.json", chat_template=None), "does not have the chat template"),
    ],
)
def test_a_model_that_would_be_another_is_refused_by_name(edited, kind, changes, message):
    with pytest.raises(ValueError, match=f"{kind} .*{message}"):
        decoder_of(edited(kind, **changes))


def test_an_idefics3_with_llama_3s_template_is_refused(edited):
    folder = edited("idefics3")
    (folder / "chat_template.jinja").write_text("<|begin_of_text|>{{ messages }}<end_of_utterance>\nAssistant:")
    with pytest.raises(ValueError, match="does not have the chat template of SmolVLM"):
        decoder_of(folder)


def test_a_template_that_is_given_opens_a_model_with_another(edited):
    folder = edited("llava", "chat_template.json", chat_template=CHATML)
    decoder = decoder_of(folder, template="user <image>{prompt} assistant")
    assert decoder(Visual(torch.ones(1, 16, 32), 4, 4), torch.tensor([[START]])).isfinite().all()


def test_llavas_prompt_has_the_tokens_of_its_processor(published):
    folder = published("llava")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    processor = transformers.LlavaProcessor(
        transformers.AutoImageProcessor.from_pretrained(folder),
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe it"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    (expected,) = processor(text=text, images=photograph(32, 32))["input_ids"]
    decoder = decoder_of(folder, prompt="Describe it")
    before, after = decoder._prompt_tokens()
    assert [token - len(SPECIAL) for token in before + [decoder.vocabulary.marker("<image>")] * 16 + after] == expected


@pytest.mark.parametrize("size", [(101, 47), (45, 150), (20, 21)])
@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(size=37, resample=2, without=["image_mean", "image_std"]),
        dict(image_processor_type="LlavaImageProcessor", do_pad=True),
        dict(image_processor_type="SiglipImageProcessor", size={"height": 32, "width": 32}, do_normalize=False),
    ],
)
def test_llavas_pixels_are_those_of_its_processor_also_once_stored(edited, settings, size):
    folder, image = edited("llava", "preprocessor_config.json", **settings), photograph(*size)
    expected = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)(image, return_tensors="pt")
    tower = BACKBONES.build({"type": "VisionTower", "weights": str(folder)})
    stored = BACKBONES.build(json.loads(json.dumps(tower.portable_spec())) | {"weights": None})
    for each in (tower, stored):
        pixels = normalize(each.read(Picture(image))[None], *each.colours.values())
        assert_close(pixels, expected["pixel_values"], atol=1.5 / 255 / 0.26, rtol=0)  # One level of a byte.


def test_a_processor_that_transformers_5_saved_is_read(edited):
    folder = edited("llava")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert VisionTower(str(folder)).resizing.shortest_edge == 32


@pytest.mark.parametrize("settings", [dict(image_processor_type="PixtralImageProcessor"), dict(do_center_crop=False)])
def test_a_processor_that_cannot_be_equalled_is_refused(edited, settings):
    folder = edited("llava", "preprocessor_config.json", **settings)
    with pytest.raises(ModcapError, match=r"the image processor of .*llava .*not supported"):
        BACKBONES.build({"type": "VisionTower", "weights": str(folder)})


def test_a_llava_that_was_stored_with_no_resizing_still_squashes(published):
    architecture = VisionTower(str(published("llava"))).hub_model.architecture
    image = photograph(101, 47)
    pixels = VisionTower(None, architecture=architecture).read(Picture(image))
    assert np.array_equal(pixels.permute(1, 2, 0), image.resize((32, 32)))


def test_a_llava_may_join_several_layers(edited):
    folder = edited("llava", vision_feature_layer=[-2, -1])
    peer = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    peer.save_pretrained(folder)
    tower, pixels = VisionTower(str(folder)).eval(), torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    tower.load_pretrained()
    inputs = dict(input_ids=torch.full((1, 16), peer.config.image_token_id), pixel_values=(pixels / 255 - 0.4) / 0.3)
    expected = torch.vstack(list(peer(**inputs).image_hidden_states))
    assert_close(tower(pixels).grid[0], expected, atol=1e-4, rtol=1e-4)
