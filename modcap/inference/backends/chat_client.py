"""Sends chat completions to one server: several at once, with retries, and with nothing from the environment but a key.

Requests run on an event loop in a thread of their own, so that an interrupted job can drop them without waiting.
"""

import asyncio
import json
import os
import random
import re
import threading
import weakref
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

import httpx2
import openai
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from modcap import __version__
from modcap.errors import ConfigError, DataError, suggest
from modcap.utils.console import log

T = TypeVar("T")

TIMEOUT = 300  # Seconds for one answer, and the longest Retry-After that is waited for.
FIRST_WAIT = 0.5  # Seconds before the first retry. Each further one waits twice as long, up to 32 times this.
_RETRIES, _RETRIES_WHEN_BUSY = 2, 10
_LONG_WAIT = 5  # Seconds. The user is told of a longer one.
# Decoding is greedy, and a loop ends, but not before a model has had room to think.
_DEFAULTS = {"temperature": 0, "max_tokens": 4096}
# What a refusal of each says. Reasoning models take neither, and a small context has no room for so many tokens.
_REFUSALS = {"temperature": re.compile("temperature"), "max_tokens": re.compile("max_(new_)?tokens|context length")}
_PLAIN_PROMPT = "Name the colour in one word."  # The user's own may hold a file's name, which a filter may refuse.
_FEWER_AT_ONCE = "If it is slow, try --batch-size 1, as a request's time in its queue counts too."
_MAX_MESSAGE = 300  # Characters of a server's own words.
_SHORTEST_SECRET = 12  # A key such as "anything", for a server that needs none, may well be a word of a caption.


class Answer(NamedTuple):
    """Holds what a model wrote, and the server's word for why it ended, in lower case."""

    text: str
    finish_reason: str


class _RequestError(Exception):
    """One request has failed.

    Attributes:
        status: The HTTP status, or ``None`` if no answer came.
        may_pass: Whether the same request could succeed later.
        retry_after: How many seconds the server asked to wait, if it did.
    """

    def __init__(
        self, reason: str, status: int | None = None, may_pass: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(reason)
        self.status, self.may_pass, self.retry_after = status, may_pass, retry_after


class _NoConnectionError(_RequestError):
    """The server could not be reached, so it has not seen the picture."""


class _NoAnswerInTimeError(_RequestError):
    """The server took the request, and kept it for over ``TIMEOUT`` seconds."""


class ChatClient:
    """Asks the ``model`` at ``endpoint`` about pictures, which are data URLs, with the key in ``MODCAP_API_KEY``.

    Args:
        plain_picture: One that any working server takes.
    """

    def __init__(self, endpoint: str, model: str, plain_picture: str) -> None:
        self.address, self.model, self._key = _checked_address(endpoint), model, _checked_key()
        self._plain_picture, self._defaults = plain_picture, _DEFAULTS
        self._slots: dict[int, asyncio.Semaphore] = {}
        self._has_told_of_waiting = False
        http = httpx2.AsyncClient(transport=_Transport(self._key), follow_redirects=False)
        # The library retries a dead server as patiently as a busy one, so the retries are made here.
        self._openai = openai.AsyncOpenAI(
            base_url=self.address,
            api_key="set by the transport",
            http_client=http,
            max_retries=0,
            timeout=httpx2.Timeout(TIMEOUT, connect=5),
        )
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=(self._loop, http), daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine that calls ``ask``. Cancelling its future drops its request."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def ask(self, image: str, prompt: str, sampling: Mapping[str, Any], at_once: int) -> Answer | DataError:
        """Ask about one picture, as one of ``at_once`` requests. Give the answer, or why this picture has none.

        Raises:
            DataError: No other picture would get an answer either.
        """
        async with self._slots.setdefault(at_once, asyncio.Semaphore(at_once)):
            try:
                return await self._with_retries(image, prompt, sampling)
            except _RequestError as error:
                is_the_servers = error.status in (401, 429) or isinstance(error, _NoConnectionError)
                if not is_the_servers and await self._takes_a_plain_picture(sampling):
                    cure = f" {_FEWER_AT_ONCE}" if isinstance(error, _NoAnswerInTimeError) else ""
                    return DataError(f"the server {error}.{cure}")
                raise DataError(f"{self.address} {error}. {await self._cure(error)}") from None

    async def _takes_a_plain_picture(self, sampling: Mapping[str, Any]) -> bool:
        """Tell a picture's failure from the server's, which statuses do not: 400 and 500 are given for both."""
        try:
            await self._with_retries(self._plain_picture, _PLAIN_PROMPT, sampling)
        except _RequestError:
            return False
        return True

    async def _with_retries(self, image: str, prompt: str, sampling: Mapping[str, Any]) -> Answer:
        retries, defaults = count(), dict(self._defaults)
        while True:
            try:
                answer = await self._request(image, prompt, {**defaults, **sampling})
            except _RequestError as error:
                refused = [name for name in defaults if _REFUSALS[name].search(str(error))]
                if refused and error.status in (400, 422):
                    del defaults[refused[0]]
                elif (seconds := _wait_after(error, next(retries))) is not None:
                    await self._wait(seconds)
                else:
                    raise
            else:
                self._defaults = defaults
                return answer

    async def _wait(self, seconds: float) -> None:
        if seconds > _LONG_WAIT and not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            log(f"The server is busy, so requests wait: this one for {seconds:.0f} s. A lower --batch-size may help.")
        await asyncio.sleep(seconds)

    async def _request(self, image: str, prompt: str, settings: dict[str, Any]) -> Answer:
        content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": prompt}]
        messages: Any = [{"role": "user", "content": content}]
        create = self._openai.chat.completions.with_raw_response.create
        try:
            response = (await create(model=self.model, messages=messages, **settings)).http_response
        except openai.APIConnectionError as error:
            cause, is_late = error.__cause__, isinstance(error, openai.APITimeoutError)
            words = self._quoted(str(cause) or type(cause).__name__)
            reason = "did not answer in time" if is_late else f"did not answer: {words}"
            if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise _NoConnectionError(reason, may_pass=True) from None
            if is_late:
                raise _NoAnswerInTimeError(reason) from None
            raise _RequestError(reason, may_pass=True) from None
        except openai.APIStatusError as error:
            status, said = error.status_code, error.body.get("message") if isinstance(error.body, dict) else None
            reason = f"answered {status}"
            if status != 401 and (words := self._quoted(said or error.body)):  # A 401 may show a part of the key.
                reason += f": {words}"
            may_pass = (status in (408, 429) or status >= 500) and error.code != "insufficient_quota"
            raise _RequestError(reason, status, may_pass, _retry_after(error.response)) from None
        answer = _parsed(response.content)
        if answer is None or (len(self._key) >= _SHORTEST_SECRET and self._key in "".join(answer)):
            raise _RequestError(f"gave no caption, but: {self._quoted(response.text)}", response.status_code)
        return answer

    def _quoted(self, said: object) -> str:
        """Make a server's own words fit for a message: short, on one line, and without the key."""
        text = str(said or "").replace(self._key, "***") if self._key else str(said or "")
        return " ".join(text.split())[:_MAX_MESSAGE].rstrip(".")

    async def _cure(self, error: _RequestError) -> str:
        if isinstance(error, _NoAnswerInTimeError):
            return f"See its log. {_FEWER_AT_ONCE}"
        if error.status is None:
            return "See that the server runs, and that --endpoint is its address."
        if error.status in (401, 403):
            return "Check the key in MODCAP_API_KEY." if self._key else "Put the server's key in MODCAP_API_KEY."
        if error.status == 429 or error.retry_after:
            return "Check the account's limits, and try again later, or with a lower --batch-size."
        if 300 <= error.status < 400:
            return "No redirect is followed, so give the final address as --endpoint."
        with suppress(Exception):  # Whatever lies at a wrong address may answer anything.
            names = [self._quoted(model.id) for model in (await self._openai.models.list(timeout=5)).data]
            if self.model not in names and error.status == 404:
                return f'It has no model "{self.model}". {suggest(self.model, names)}'
            return "It fails on a plain picture too. See its log, and that the model takes images."
        return "Check --endpoint, which usually ends in /v1, and that the model takes images."


class _Transport(httpx2.AsyncHTTPTransport):
    """Connects directly, whatever proxy the environment names, and sends only these headers.

    The ``openai`` library would add those of ``OPENAI_ORG_ID``, ``OPENAI_CUSTOM_HEADERS`` and more, which are meant for
    another server.
    """

    def __init__(self, key: str) -> None:
        super().__init__(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None))
        self._headers = {"Accept": "application/json", "Content-Type": "application/json"}
        self._headers["User-Agent"] = f"modcap/{__version__}"
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        content, extensions = await request.aread(), request.extensions
        own = httpx2.Request(request.method, request.url, headers=self._headers, content=content, extensions=extensions)
        return await super().handle_async_request(own)


def _run(loop: asyncio.AbstractEventLoop, http: httpx2.AsyncClient) -> None:
    """Run the loop until its client is let go, and then close the connections."""
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        runner.run(http.aclose())


def _checked_address(endpoint: str) -> str:
    """Give the address up to ``/chat/completions``. No message repeats it, as it might hold a key."""
    url = httpx2.URL()
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(endpoint.strip())
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 2**16:
        raise ConfigError("--endpoint must be a whole address, such as http://localhost:11434/v1")
    if url.userinfo or url.query or url.fragment:
        raise ConfigError("--endpoint may have no password, ? or #. Put the server's key in MODCAP_API_KEY.")
    return str(url).rstrip("/?#").removesuffix("/chat/completions")


def _checked_key() -> str:
    key = os.environ.get("MODCAP_API_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise ConfigError("MODCAP_API_KEY has a space or a character that no key has. Set it to the key alone.")
    return key


def _parsed(body: bytes) -> Answer | None:
    """Read a completion's first choice, or give ``None`` if it is none, or a refusal.

    Thinking that a server has set apart, in another field or in a part of another type, is left there.
    """
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        choice = json.loads(body)["choices"][0]
        content = choice["message"].get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        if not choice["message"].get("refusal"):
            # JSON can spell half a character, which no file could then hold.
            return Answer(content.encode(errors="ignore").decode(), (choice.get("finish_reason") or "").lower())
    return None


def _retry_after(response: httpx2.Response) -> float | None:
    """Read ``Retry-After``, which is a number of seconds or a date."""
    header = response.headers.get("retry-after", "")
    if re.fullmatch(r"\d+\.\d+", header):
        return float(header)
    with suppress(InvalidHeader, ValueError, OverflowError):
        return Retry().parse_retry_after(header)
    return None


def _wait_after(error: _RequestError, retries: int) -> float | None:
    """Give the seconds to wait before a failed request is sent again, or ``None`` to give it up."""
    is_busy = error.status == 429 or error.retry_after is not None
    asked = error.retry_after or 0
    if not error.may_pass or retries >= (_RETRIES_WHEN_BUSY if is_busy else _RETRIES) or asked > TIMEOUT:
        return None
    return max(asked, FIRST_WAIT * min(2**retries, 32) * random.uniform(0.75, 1))
