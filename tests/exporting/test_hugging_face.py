"""transformers alone gives modcap's greedy captions from an exported folder."""

import json

import pytest
import torch
from PIL import Image

import modcap
from modcap.data.images.picture import Picture
from modcap.exporting.hugging_face import FILES

transformers = pytest.importorskip("transformers")

TOKENS = 8


def generated(folder, photos, *texts):
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    question = [{"type": "text", "text": text} for text in texts]
    chats = [[{"role": "user", "content": [{"type": "image", "image": Image.open(p)}, *question]}] for p in photos]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=TOKENS)[:, inputs["input_ids"].shape[1] :]
    return [[token for token in own if token != processor.tokenizer.eos_token_id] for own in tokens.tolist()]


def greedy(model, photos, **decoding):
    backend = modcap.Captioner.load(model, device="cpu").backend
    decoder = backend.model.decoder.with_prompt(decoding["prompt"]) if decoding else backend.model.decoder
    pixels = torch.stack([backend.model.backbone.read(Picture(p)) for p in photos])
    with torch.no_grad():
        tokens = backend.build_search(backend.search)(decoder, backend.model.backbone(pixels)).tokens
    return [[token - 4 for token in own if token >= 4] for own in tokens[:, 0, :TOKENS].tolist()]


@pytest.mark.parametrize(
    ("kind", "learned_tokens"), [("idefics3", 0), ("smolvlm", 5), ("idefics3", 200), ("llava", 0), ("llava", 5)]
)
def test_transformers_gives_the_same_greedy_captions(tuned, photos, tmp_path, kind, learned_tokens):
    decoder = {"model.decoder.prompt": 'Describe {{ "it" }}\\n, {% é', "model.decoder.learned_tokens": learned_tokens}
    model, photos = tuned(kind, decoder, {"beam_size": 1, "max_length": TOKENS}), photos[:4]
    folder = modcap.export(model, format="transformers", output=tmp_path / "out")
    assert {file.name for file in folder.iterdir()} == set(FILES)
    if kind == "llava":  # Its processor scales before it crops, which rounds otherwise. These are only cropped.
        for photo in photos:
            Image.open(photo).resize((48, 32)).save(tmp_path / photo.name)
        photos = [tmp_path / photo.name for photo in photos]
    expected = greedy(model, photos)
    assert len(set(map(tuple, expected))) > 1
    assert generated(folder, photos) == expected
    assert generated(folder, photos, "Two boats?") == greedy(model, photos, prompt="Two boats?") != expected


def test_it_has_what_llama_cpps_converter_looks_for(tuned, tmp_path):
    folder = modcap.export(tuned("idefics3"), format="transformers", output=tmp_path / "out")
    assert json.loads((folder / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
    text = json.loads((folder / "config.json").read_text())["text_config"]
    assert text["rope_theta"] == text["rope_parameters"]["rope_theta"]
    assert text["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model.dim": 32}, "parts of its own"),
        ({"model.backbone.merged_share": 0.5}, "merges tokens"),
        ({"model.backbone.resizing": {"shortest_edge": 40}}, "cannot crop or pad"),
        ({"model.decoder.template": "<image>{prompt}:"}, "lacks the markers"),
    ],
)
def test_what_transformers_would_caption_otherwise_is_refused(tuned, tmp_path, options, reason):
    with pytest.raises(modcap.ModcapError, match=reason):
        modcap.export(tuned("idefics3", options), format="transformers", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_lower_resolution_is_left_behind_and_named(tuned, cli, tmp_path):
    command = "export", tuned("idefics3", {"model.backbone.int8_image_size": 24}), "--format", "transformers"
    assert "for ONNX also in int8" in cli(*command, "--output", tmp_path / "out", "--precision", "int8", fails=True).err
    assert "of `modcap caption --precision fp32`" in cli(*command, "--output", tmp_path / "out").err


def test_bands_and_a_stretch_are_left_behind_and_named(tuned, cli, tmp_path):
    file = tuned("idefics3") / "config.json"
    rendering = {"bands": [4, 3, 2], "stretch": [0.0, 3000.0]}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rendering": rendering}))
    said = cli("export", file.parent, "--format", "transformers", "--output", tmp_path / "out").err
    assert "--bands 4,3,2 --stretch 0,3000, which transformers does not apply" in said
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1


def test_a_papers_model_is_sent_to_onnx(random_model, tmp_path):
    with pytest.raises(modcap.ModcapError, match=r"no pretrained vision-language model.*--format onnx"):
        modcap.export(random_model(), format="transformers", output=tmp_path / "out")
