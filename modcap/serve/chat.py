"""OpenAI's chat completions and list of models, so that its clients can use a modcap model."""

import asyncio
import base64
import json
import re
import secrets
import time
from tempfile import TemporaryFile
from typing import IO, Any, Literal

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field, ValidationError, field_validator
from starlette.concurrency import run_in_threadpool

from modcap.errors import ConfigError
from modcap.inference.call import as_literal
from modcap.serve.access import CHAT_PATH, MODELS_PATH
from modcap.serve.uploads import Failure, Upload, Uploads

_MAX_PARTS = 1000  # Messages in a request, and parts in a message.
_MAX_PROMPT = 20_000  # Characters.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_EXAMPLE = {
    "model": "any",
    "messages": [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,/9j/..."}}]}
    ],
}


class _Image(BaseModel):
    url: str


class _Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str | None = None  # Typed clients send the field that a part does not use as null.
    image_url: _Image | str | None = None


class _Message(BaseModel):
    role: str
    content: list[_Part] = Field([], max_length=_MAX_PARTS, fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content or []

    def texts(self) -> list[str]:
        return [part.text.strip() for part in self.content if part.text and part.text.strip()]

    def urls(self) -> list[str]:
        images = (part.image_url or "" for part in self.content if part.type == "image_url")
        return [image if isinstance(image, str) else image.url for image in images]


class _Chat(BaseModel):
    """The fields of a request that are read. The model decodes as it always does, so the others are passed over."""

    messages: list[_Message] = Field(min_length=1, max_length=_MAX_PARTS, fail_fast=True)
    stream: bool | None = None
    n: Literal[1] | None = None

    def prompt(self) -> str:
        """Join the system's instructions and the user's last words."""
        system = [message for message in self.messages if message.role in ("system", "developer")]
        user = [message for message in self.messages if message.role == "user" and message.texts()]
        prompt = "\n".join(text for message in [*system, *user[-1:]] for text in message.texts())
        if len(prompt) > _MAX_PROMPT:
            raise HTTPException(400, f"the prompt has over {_MAX_PROMPT:,} characters. Shorten it.")
        return prompt

    def image(self) -> bytes:
        """Give the conversation's last image."""
        urls = next(filter(None, (message.urls() for message in reversed(self.messages))), [])
        if len(urls) != 1:
            raise HTTPException(400, f"this model captions one image at a time, and the message has {len(urls)}.")
        if not (header := _DATA_URL.match(urls[0])):
            raise HTTPException(400, "this server fetches no URL. Send the image as data:image/jpeg;base64,...")
        try:
            return base64.b64decode(urls[0][header.end() :])
        except ValueError as error:
            raise HTTPException(400, "the image's data is not base64.") from error


def chat_routes(uploads: Uploads, model: str) -> APIRouter:
    """Make the routes for the model of this name."""
    router, started = APIRouter(), int(time.time())
    parsing = asyncio.Lock()  # One request at a time is in memory. The others wait on the disk, as forms do.

    @router.get(MODELS_PATH, summary="List the one model, as OpenAI's clients expect")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": model, "object": "model", "created": started, "owned_by": "modcap"}]}

    @router.post(
        CHAT_PATH,
        summary="Caption an image, as OpenAI's clients ask",
        openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"example": _EXAMPLE}}}},
    )
    async def complete(request: Request) -> Response:
        """Send one image as a `data:` URL. Any text is the prompt, if the model takes one."""
        with uploads.admitted(), TemporaryFile() as file:
            async for chunk in request.stream():
                file.write(chunk)
            async with parsing:
                prompt, wants_stream = await run_in_threadpool(_leave_only_the_image, file)
            decoding = {"prompt": as_literal(prompt)} if prompt and uploads.takes_prompt else {}
            try:
                (outcome,) = await uploads.outcomes([Upload(file)], decoding=decoding)
            except ConfigError as error:  # The model has refused the prompt.
                raise HTTPException(400, str(error)) from error
        if isinstance(outcome, Failure):
            raise HTTPException(outcome.status, f"the image: {outcome.reason}")
        return _answer(outcome.text, model, wants_stream)

    return router


def _leave_only_the_image(file: IO[bytes]) -> tuple[str, bool]:
    """Replace the request in ``file`` by its image. Give its prompt, and whether it asks for a stream."""
    file.seek(0)
    try:
        chat = _Chat.model_validate_json(file.read())
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}.") from error
    file.seek(0)
    file.truncate(file.write(chat.image()))
    file.seek(0)
    return chat.prompt(), bool(chat.stream)


def _answer(caption: str, model: str, as_stream: bool) -> Response:
    """Give a completion. A search settles no word before its last, so a stream has the whole caption in one piece."""
    about = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    message = {"role": "assistant", "content": caption}
    if not as_stream:
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return JSONResponse(about | {"object": "chat.completion", "choices": [choice]})
    choices = [
        {"index": 0, "delta": message, "finish_reason": None},
        {"index": 0, "delta": {}, "finish_reason": "stop"},
    ]
    events = [json.dumps(about | {"object": "chat.completion.chunk", "choices": [choice]}) for choice in choices]
    return Response("".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]), media_type="text/event-stream")
