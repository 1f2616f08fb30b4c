"""The backend ``openai:NAME``, which asks any server that speaks OpenAI's chat completions."""

import base64
import io
import math
import re
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import accumulate
from typing import Any, NamedTuple

from PIL import Image

from modcap.data.images.picture import Picture, resize_longest
from modcap.errors import ConfigError, DataError, require
from modcap.inference.backends.base import BACKENDS, Backend
from modcap.inference.types import Caption, Key, Options
from modcap.text.sentences import as_paragraph, has_stop, whole_sentences
from modcap.utils.files import digest

MAX_SIDE = 1024  # Pixels. A larger picture is scaled down to this.
PROMPTS = {
    "short": "Describe the image in one short sentence.",
    "long": "Describe the image in detail, and only what can be seen.",
}
ONE_PARAGRAPH = "Answer with one paragraph of three to five sentences, in plain text."
USUAL_WORDS = {"short": 40, "long": 150}  # An answer of more is shortened.

_MAX_REQUESTS = 256
# Servers' words for an answer that ended itself.
_WHOLE = {"", "stop", "eos", "eos_token", "stop_sequence", "end_turn"}
# How models mark their thinking, where a server leaves it in the answer. A chat template may have opened it already.
_THINKING_MARKS = {
    r"<(?:seed:)?(?:think|thinking|thought|reasoning)>": r"</(?:seed:)?(?:think|thinking|thought|reasoning)>",
    r"\[THINK]": r"\[/THINK]",
    r"◁think▷": r"◁/think▷",
    r"<\|channel>": r"<channel\|>",
    r"<\|channel\|>": r"final<\|message\|>",
    r"<unused94>": r"<unused95>",
}
_THINKING_OPENS = re.compile("|".join(_THINKING_MARKS), re.I)
_THINKING_CLOSES = re.compile("|".join(_THINKING_MARKS.values()), re.I)
_ANSWER_MARKS = re.compile(r"</?answer>|<\|(?:begin|end)_of_box\|>")
# As in "Here is a description of the image:".
_PREAMBLE = re.compile(r"\A(Here(.s| is| are)|Okay|Sure|Certainly)\b.*:\s*(\n\s*|\Z)")
_HEADING = re.compile(r"^#+ .*\n", re.M)
_LIST_ITEM = re.compile(r"^ *(?:[-*•]|\d{1,2}[.)]) +(.*\S)", re.M)


class _Call(NamedTuple):
    """Holds what each request of one call asks.

    Attributes:
        is_limit_strict: Whether ``max_words`` is the user's, and so holds for a first sentence too.
    """

    prompt: str
    sampling: dict[str, Any]
    at_once: int
    is_long: bool
    max_words: float
    is_limit_strict: bool


@BACKENDS.register_module("openai")
class Endpoint(Backend):
    """Captions with the model NAME of the server at --endpoint: Ollama, llama.cpp, vLLM, LM Studio or a hosted one.

    Each picture is one request, and the batch size is how many are sent at once. It needs the ``openai`` extra.
    """

    decoding_options = ("prompt", "length", "max_length", "temperature", "top_p")
    batch_size = 4
    batches_ahead = 4  # While one batch waits for its slowest answer, the next keep the server busy.

    def __init__(self, name: str, endpoint: str | None) -> None:
        if not name.strip():
            raise ConfigError("openai: needs the name that the server has for its model, as in openai:gemma3.")
        if not endpoint:
            raise ConfigError(f"openai:{name} needs its server's address, as in --endpoint http://localhost:11434/v1")
        require("openai", "an endpoint")
        from modcap.inference.backends.chat_client import ChatClient

        self._client = ChatClient(endpoint, name, _as_data_url(Image.new("RGB", (224, 224), "grey")))

    def identity(self) -> str:
        """Cover the address too, as some servers answer to any name."""
        return digest([self._client.address, self._client.model, PROMPTS, ONE_PARAGRAPH, USUAL_WORDS, MAX_SIDE])

    def prepare(self, options: Options) -> _Call:
        if "prefix" in options.decoding:
            raise ConfigError("a server's model takes no --prefix. To add text before each caption, use --prepend.")
        given = super().prepare(options).decoding
        if options.batch_size > _MAX_REQUESTS:
            raise ConfigError(f"--batch-size is how many requests are sent at once, and at most {_MAX_REQUESTS}.")
        if given.get("max_length", 1) < 1:
            raise ConfigError(f"--max-length must be at least 1, not {given['max_length']}.")
        length = given.get("length", "short")
        prompt, max_words = given.get("prompt", PROMPTS[length]), float(USUAL_WORDS[length])
        if length == "long":
            prompt = f"{prompt} {ONE_PARAGRAPH}"
        elif "prompt" in given:
            max_words = math.inf
        if "max_length" in given:
            prompt, max_words = f"{prompt} Use at most {given['max_length']} words.", given["max_length"]
        return _Call(prompt, _sampling(options), options.batch_size, length == "long", max_words, "max_length" in given)

    def read(self, picture: Picture, call: _Call) -> str:
        return _as_data_url(picture.rgb)

    def caption(self, pictures: Mapping[Key, str], call: _Call) -> dict[Key, Future[Caption | DataError]]:
        return {key: self._client.start(self._caption(image, call)) for key, image in pictures.items()}

    async def _caption(self, image: str, call: _Call) -> Caption | DataError:
        answer = await self._client.ask(image, call.prompt, call.sampling, call.at_once)
        if isinstance(answer, DataError):
            return answer
        if answer.finish_reason == "length":
            cure = "Try --temperature 0.6, in a new job for this image."  # A job resumes only with its own settings.
            return DataError(f"the answer was cut off, as when a model loops or thinks too long. {cure}")
        if answer.finish_reason not in _WHOLE:
            return DataError(f'the server ended the answer with "{answer.finish_reason}".')
        text = without_thinking(answer.text)
        if answer.text.strip() and not text:
            return DataError("the model gave its thinking, and no answer.")
        return _as_asked(_PREAMBLE.sub("", text), call)


def _sampling(options: Options) -> dict[str, Any]:
    """Give the fields of a request that the user has set for sampling."""
    sampling = {name: options.decoding[name] for name in ("temperature", "top_p") if name in options.decoding}
    if not (0 <= sampling.get("temperature", 0) <= 2 and 0 < sampling.get("top_p", 1) <= 1):
        raise ConfigError("expected 0 <= temperature <= 2 and 0 < top_p <= 1.")
    if "top_p" in sampling:
        sampling.setdefault("temperature", 1.0)
    if options.seed is not None:
        sampling["seed"] = options.seed
    return sampling


def _as_data_url(image: Image.Image) -> str:
    """Encode a picture as a JPEG that holds its pixels and nothing else, scaled down if it is large."""
    small = resize_longest(image, MAX_SIDE) if max(image.size) > MAX_SIDE else image.copy()
    small.info = {}  # Pillow would write a comment from here.
    small.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def without_thinking(text: str) -> str:
    """Keep what follows the model's last thought, up to any thought that it never finished."""
    answer = _THINKING_CLOSES.split(text)[-1]
    return _ANSWER_MARKS.sub("", _THINKING_OPENS.split(answer)[0]).strip()


def _as_asked(text: str, call: _Call) -> Caption | DataError:
    """Hold an answer to its length, as small models pay no heed to one, by keeping its first sentences that fit.

    Those go on one line, as trainers read a sidecar, and none goes twice.
    """
    if not call.is_long and len(text.split()) <= call.max_words:
        return Caption(text)
    prose = _without_markdown(text)
    sentences = list(dict.fromkeys(whole_sentences(prose))) or [" ".join(prose.split())]
    fitting = sum(words <= call.max_words for words in accumulate(len(own.split()) for own in sentences))
    if not fitting and call.is_limit_strict:
        return DataError(f"the answer's first sentence has over {call.max_words} words. Raise --max-length.")
    return Caption(as_paragraph(sentences[: max(1, fitting)]))


def _without_markdown(text: str) -> str:
    """Leave out headings and bold marks, and make each item of a list a sentence."""

    def as_sentence(item: re.Match[str]) -> str:
        return item[1] if has_stop(item[1]) or item[1].endswith(":") else f"{item[1].rstrip(',;')}."

    return _LIST_ITEM.sub(as_sentence, _HEADING.sub("", text.replace("**", "")))
