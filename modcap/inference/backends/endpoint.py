"""The backend ``openai:NAME``, which asks any server that speaks OpenAI's chat completions."""

import base64
import io
import re
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from PIL import Image

from modcap.data.images.picture import Picture, resize_longest
from modcap.errors import ConfigError, DataError, require
from modcap.inference.backends.base import BACKENDS, Backend
from modcap.inference.types import Caption, Key, Options
from modcap.utils.files import digest

MAX_SIDE = 1024  # Pixels. A larger picture is scaled down to this.
PROMPTS = {
    "short": "Describe the image in one short sentence.",
    "long": "Describe the image in detail, and only what can be seen.",
}
ONE_PARAGRAPH = "Answer with one paragraph of three to five sentences, in plain text."

_MAX_REQUESTS = 256
_WHOLE = {
    "",
    "stop",
    "eos",
    "eos_token",
    "stop_sequence",
    "end_turn",
}  # Servers' words for an answer that ended itself.
# How models mark their thinking, where a server leaves it in the answer. A chat template may have opened it already.
_THINKING_OPENS = re.compile(r"<(seed:)?(think|thinking|thought|reasoning)>|\[THINK]|◁think▷|<\|channel\|?>", re.I)
_THINKING_CLOSES = re.compile(
    r"</(?:seed:)?(?:think|thinking|thought|reasoning)>|\[/THINK]|◁/think▷|<channel\|>|final<\|message\|>", re.I
)
_ANSWER_MARKS = re.compile(r"</?answer>|<\|(?:begin|end)_of_box\|>")


class _Call(NamedTuple):
    """Holds what each request of one call asks."""

    prompt: str
    sampling: dict[str, Any]
    is_long: bool
    at_once: int


@BACKENDS.register_module("openai")
class Endpoint(Backend):
    """Captions with the model NAME of the server at --endpoint: Ollama, llama.cpp, vLLM, LM Studio or a hosted one.

    Each picture is one request, and the batch size is how many are sent at once. It needs the ``openai`` extra.
    """

    decoding_options = ("prompt", "length", "temperature", "top_p")
    batch_size = 4
    batches_ahead = 2  # While one batch waits for its slowest answer, the next keep the server busy.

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
        return digest([self._client.address, self._client.model, PROMPTS, ONE_PARAGRAPH, MAX_SIDE])

    def prepare(self, options: Options) -> _Call:
        if "prefix" in options.decoding:
            raise ConfigError("a server's model takes no --prefix. To add text before each caption, use --prepend.")
        given = super().prepare(options).decoding
        if options.batch_size > _MAX_REQUESTS:
            raise ConfigError(f"--batch-size is how many requests are sent at once, and at most {_MAX_REQUESTS}.")
        sampling = {name: given[name] for name in ("temperature", "top_p") if name in given}
        if not (0 <= sampling.get("temperature", 0) <= 2 and 0 < sampling.get("top_p", 1) <= 1):
            raise ConfigError("expected 0 <= temperature <= 2 and 0 < top_p <= 1.")
        if sampling:
            sampling.setdefault("temperature", 1.0)
        if options.seed is not None:
            sampling["seed"] = options.seed
        length = given.get("length", "short")
        prompt = given.get("prompt", PROMPTS[length])
        if length == "long":
            prompt = f"{prompt} {ONE_PARAGRAPH}"
        return _Call(prompt, sampling, length == "long", options.batch_size)

    def read(self, picture: Picture, call: _Call) -> str:
        return _as_data_url(picture.rgb)

    def caption(self, pictures: Mapping[Key, str], call: _Call) -> dict[Key, Future[Caption | DataError]]:
        return {key: self._client.start(self._caption(image, call)) for key, image in pictures.items()}

    async def _caption(self, image: str, call: _Call) -> Caption | DataError:
        answer = await self._client.ask(image, call.prompt, call.sampling, call.at_once)
        if isinstance(answer, DataError):
            return answer
        if answer.finish_reason == "length":
            return DataError("the answer was cut off, as when a model loops or thinks too long. Try --temperature 0.6.")
        if answer.finish_reason not in _WHOLE:
            return DataError(f'the server ended the answer with "{answer.finish_reason}".')
        text = without_thinking(answer.text)
        if answer.text.strip() and not text:
            return DataError("the model gave its thinking, and no answer.")
        return Caption(as_paragraph(text) if call.is_long else text)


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


def as_paragraph(text: str) -> str:
    """Put a text on one line, as trainers read a sidecar, and leave out each sentence that it has said already."""
    sentences = re.split(r"(?<=\w{3}[.!?]) ", " ".join(text.split()))  # "St." and "Dr." end no sentence.
    return " ".join(dict.fromkeys(sentences))
