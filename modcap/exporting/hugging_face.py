"""Writes a vision-language model as a standard ``transformers`` folder, with its processor and chat template."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modcap.errors import ExportError
from modcap.inference.backends.model import ModelBackend
from modcap.models.encoders.encoder import Identity
from modcap.models.vlm.families import LLaVA, SmolVLM
from modcap.models.vlm.language_model import LanguageModel
from modcap.models.vlm.vision_tower import VisionTower
from modcap.text.vocabulary import SPECIAL
from modcap.utils.files import read_json, write_json

FILES = (
    *("model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("processor_config.json", "chat_template.jinja", "config.json"),
)

# SmolVLM's processor writes these markers around an image by itself.
_MARKED_IMAGE = "<fake_token_around_image><global-img><image><fake_token_around_image>"
_CHAT_TEMPLATE = """\
{%- for message in messages -%}
    {%- set turn = namespace(images='', text='') -%}
    {%- if message['content'] is string -%}
        {%- set turn.text = message['content'] -%}
    {%- else -%}
        {%- for part in message['content'] -%}
            {%- if part['type'] == 'text' -%}
                {%- set turn.text = turn.text + part['text'] -%}
            {%- else -%}
                {%- set turn.images = turn.images + '<image>' -%}
            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
    {%- if message['role'] == 'assistant' -%}
        {{- ANSWER -}}
    {%- else -%}
        {{- QUESTION -}}
    {%- endif -%}
{%- endfor -%}
"""


def write(backend: ModelBackend, folder: Path) -> None:
    """Write the model into an empty folder, or raise ``ExportError`` if ``transformers`` has no such model."""
    from transformers import logging

    tower, decoder = _parts(backend)
    tokenizer = _tokenizer(decoder, folder)
    model = _whole_model(tower, decoder)
    model.generation_config = _generation_config(backend, decoder)
    _processor(tower, model.config, tokenizer, _chat_template(decoder, tokenizer)).save_pretrained(folder)
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    _suit_version_4(folder)


def _parts(backend: ModelBackend) -> tuple[VisionTower, LanguageModel]:
    model = backend.model
    tower, decoder = model.backbone, model.decoder
    if type(tower) is not VisionTower or type(decoder) is not LanguageModel:
        reason = "it is no pretrained vision-language model, as those of vlm/custom are"
    elif model.regions or type(model.encoder) is not Identity or type(decoder.project) is not nn.Identity:
        reason = "it has parts of its own between the vision tower and the language model"
    elif tower.hub_model.architecture != decoder.hub_model.architecture:
        reason = "its vision tower and its language model come from different models"
    elif type(tower.family) not in (SmolVLM, LLaVA):
        reason = f"the processor of a {type(tower.family).__name__} is unknown"
    elif tower.spec.get("merged_share"):
        reason = "its vision tower merges tokens"
    elif isinstance(tower.family, SmolVLM) and _MARKED_IMAGE not in decoder.template:
        reason = "its template lacks the markers that SmolVLM's processor puts around an image"
    else:
        return tower, decoder
    raise ExportError(f"transformers cannot run this model: {reason}. Try --format onnx.")


def _whole_model(tower: VisionTower, decoder: LanguageModel) -> Any:
    """Put the two halves back into one ``transformers`` model, which shares their weights."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(**decoder.hub_model.architecture)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    nn.ModuleDict(tower.family.vision_modules(model)).load_state_dict(tower.network.state_dict(), assign=True)
    model.get_decoder().load_state_dict(decoder.network.state_dict(), assign=True)
    model.get_output_embeddings().weight = nn.Parameter(decoder.classifier.state_dict()["weight"].clone())
    return model


def _tokenizer(decoder: LanguageModel, folder: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    decoder.vocabulary.save(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), padding_side="left")
    first, end = decoder.network.config.bos_token_id, decoder._end_markers()[0] - len(SPECIAL)
    tokenizer.bos_token = None if first is None else tokenizer.convert_ids_to_tokens(first)
    tokenizer.eos_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(end)
    # Written into the chat template, {bos} would cost the first word the space that SentencePiece gives it.
    tokenizer.add_bos_token = first is not None and decoder.template.startswith("{bos}")
    return tokenizer


def _generation_config(backend: ModelBackend, decoder: LanguageModel) -> Any:
    """Make greedy search the default, among the tokens that modcap lets a caption have."""
    from transformers import GenerationConfig

    search = backend.build_search(backend.search)
    ends = [marker - len(SPECIAL) for marker in decoder._end_markers()]
    unspeakable = decoder.vocabulary._piece_tables.unspeakable[len(SPECIAL) :].tolist()
    unspeakable += [True] * (decoder.network.config.vocab_size - len(unspeakable))  # The tokeniser lacks these.
    return GenerationConfig(
        eos_token_id=ends,
        pad_token_id=ends[0],
        min_new_tokens=1,
        max_new_tokens=search.max_tokens,
        suppress_tokens=[token for token, is_barred in enumerate(unspeakable) if is_barred and token not in ends],
    )


def _processor(tower: VisionTower, config: Any, tokenizer: Any, chat_template: str) -> Any:
    from transformers import Idefics3ImageProcessor, Idefics3Processor, LlavaImageProcessor, LlavaProcessor

    side, resizing, patch = tower.image_size, tower.resizing, config.vision_config.patch_size
    settings: dict[str, Any] = tower.colours | {"resample": resizing.resample}
    if isinstance(tower.family, SmolVLM):
        if resizing.shortest_edge or resizing.padding:
            raise ExportError("SmolVLM's processor cannot crop or pad an image as this model does. Try --format onnx.")
        # With neither of its first two steps, the processor squashes an image to the square at once.
        settings |= {"do_resize": False, "do_image_splitting": False}
        images = Idefics3ImageProcessor(size={"longest_edge": side}, max_image_size={"longest_edge": side}, **settings)
        return Idefics3Processor(images, tokenizer, (side // patch // config.scale_factor) ** 2, chat_template)
    if resizing.padding not in (None, [int(255 * value) for value in settings["image_mean"]]):
        raise ExportError("LLaVA's processor cannot pad an image with this model's colour. Try --format onnx.")
    square = {"height": side, "width": side}
    size = {"shortest_edge": resizing.shortest_edge} if resizing.shortest_edge else square
    images = LlavaImageProcessor(size=size, crop_size=square, do_pad=resizing.padding is not None, **settings)
    strategy = config.vision_feature_select_strategy
    class_tokens = int(strategy == "default")
    return LlavaProcessor(images, tokenizer, patch, strategy, chat_template, num_additional_image_tokens=class_tokens)


def _chat_template(decoder: LanguageModel, tokenizer: Any) -> str:
    """Write the model's template in Jinja. A message with no text is asked the prompt that it was trained with."""
    template = decoder.template.removeprefix("{bos}").replace(_MARKED_IMAGE, "<image>")
    prompt = decoder.prompt.replace("<image>", "")
    slots = {"<image>": "turn.images", "{prompt}": f"(turn.text or {_literal(prompt)})"}
    pieces = filter(None, re.split("(<image>|{prompt})", template))
    expressions = {
        "QUESTION": " + ".join(slots.get(piece) or _literal(piece) for piece in pieces),
        "ANSWER": f"' ' + turn.text + {_literal(tokenizer.eos_token)}",
    }
    return re.sub("QUESTION|ANSWER", lambda name: expressions[name[0]], _CHAT_TEMPLATE)


def _suit_version_4(folder: Path) -> None:
    """Spell two things as ``transformers`` 4 reads them too. llama.cpp's converter installs that version."""
    tokenizer = read_json(folder / "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    tokenizer.pop("extra_special_tokens", None)  # tokenizer.json has them.
    write_json(folder / "tokenizer_config.json", tokenizer)
    config = read_json(folder / "config.json")
    text, rope = config["text_config"], config["text_config"]["rope_parameters"]
    text["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        text["rope_scaling"] = rope
    write_json(folder / "config.json", config)


def _literal(text: str) -> str:
    """Quote text for Jinja, whose strings are written as JSON's are. A prompt's braces then stay text."""
    return json.dumps(text, ensure_ascii=False)
