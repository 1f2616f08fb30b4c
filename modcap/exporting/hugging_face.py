"""Writes a vision-language model as a standard ``transformers`` folder, with its processor and chat template."""

import json
import re
import shutil
from collections.abc import Mapping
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
from modcap.utils.console import log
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
    learned = _add_learned_prompt(decoder, model, tokenizer) if decoder.learned_tokens else None
    model.generation_config = _generation_config(backend, decoder, model.config.text_config.vocab_size)
    chat_template = _chat_template(decoder, tokenizer.eos_token, learned)
    _processor(tower, model.config, tokenizer, chat_template).save_pretrained(folder)
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # They are saved for their owner alone, and a server runs as another.
        shutil.copymode(folder / "config.json", file)
    _suit_version_4(folder)
    if tower.int8_image_size != tower.image_size:
        log(
            f"transformers cannot show this model images of {tower.int8_image_size} pixels, as int8 does. "
            f"It takes {tower.image_size}, and gives the greedy captions of `modcap caption --precision fp32`."
        )
    shown = {"bands": backend.rendering.bands, "stretch": backend.rendering.stretch}
    if flags := [f"--{name} {','.join(f'{x:g}' for x in values)}" for name, values in shown.items() if values]:
        log(
            f"This model sees rasters with {' '.join(flags)}, which transformers does not apply. "
            "Give it colour pictures that are made so, or take --format onnx."
        )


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
    elif tower.merged_share:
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
    # llama.cpp's converter knows the language model by this name.
    model.config.text_config.architectures = [type(model.get_decoder()).__name__.replace("Model", "ForCausalLM")]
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


@torch.no_grad()
def _add_learned_prompt(decoder: LanguageModel, model: Any, tokenizer: Any) -> str:
    """Give each embedding after the image a new token, and give the text that spells those."""
    after = torch.tensor(decoder._prompt_tokens()[1])
    embeddings = torch.cat([decoder._embed_prompt(after[:-1]), decoder._embed(after[-1:])])
    names = [f"<learned_prompt_{number}>" for number in range(len(after))]
    # SmolVLM's processor writes the first of them itself. The tokeniser prefers the longer match.
    marker = _MARKED_IMAGE.partition("<image>")[2] if _MARKED_IMAGE in decoder.template else ""
    tokens = [marker + names[0], *names[1:]]
    tokenizer.add_tokens(tokens, special_tokens=True)
    size = model.config.text_config.vocab_size = max(len(tokenizer), model.config.text_config.vocab_size)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        # A token whose weights are the mean of all is never the likeliest.
        new = layer.weight.mean(dim=0).expand(size - len(layer.weight), -1)
        layer.weight = nn.Parameter(torch.cat([layer.weight, new]))
    model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(tokens)] = embeddings
    return "".join(names)


def _generation_config(backend: ModelBackend, decoder: LanguageModel, vocab_size: int) -> Any:
    """Make greedy search the default, among the tokens that modcap lets a caption have."""
    from transformers import GenerationConfig

    search = backend.build_search(backend.search)
    ends = [marker - len(SPECIAL) for marker in decoder._end_markers()]
    unspeakable = decoder.vocabulary._piece_tables.unspeakable[len(SPECIAL) :].tolist()
    unspeakable += [True] * (vocab_size - len(unspeakable))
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


def _chat_template(decoder: LanguageModel, end_marker: str, learned: str | None) -> str:
    """Write the model's template in Jinja. A message with no text is asked the model's own prompt, plain or learned."""
    template = decoder.template.removeprefix("{bos}").replace(_MARKED_IMAGE, "<image>")
    own = template.replace("{prompt}", decoder.prompt.replace("<image>", ""))
    before, image, after = own.partition("<image>")
    asked = _expression(template, {"<image>": "turn.images", "{prompt}": "turn.text"})
    unasked = _expression(before + image + (learned or after), {"<image>": "turn.images"})
    expressions = {
        "QUESTION": f"({asked}) if turn.text else ({unasked})",
        "ANSWER": _expression(f" {{answer}}{end_marker}", {"{answer}": "turn.text"}),
    }
    return re.sub("QUESTION|ANSWER", lambda name: expressions[name[0]], _CHAT_TEMPLATE)


def _expression(text: str, variables: Mapping[str, str]) -> str:
    """Write text as a Jinja expression with these variables in it. All else is quoted, and so stays text."""
    pieces = filter(None, re.split(f"({'|'.join(map(re.escape, variables))})", text))
    return " + ".join(variables.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)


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
