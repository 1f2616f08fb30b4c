"""The options that work alike with every backend: a prompt that names each file, and text before each caption."""

import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from modcap.errors import ConfigError, DataError
from modcap.inference.backends.base import Backend
from modcap.inference.inputs import absolute
from modcap.inference.types import Caption, Item, Options

_FIELD = re.compile(r"\{\{(?P<escaped>name|folder)\}\}|\{(?P<field>name|folder)\}")
_OTHER_FIELD = re.compile(r"\{(?!name\}|folder\})[A-Za-z_]+\}")
_NOT_TEXT = re.compile(r"[\ud800-\udfff]")  # These stand for bytes that are not UTF-8.


class Call:
    """One call's options, divided between the backend and the captioner. Making it checks them.

    The backend gets no ``prepend``, no ``length`` but ``"long"``, and each picture's prompt with its fields filled in.

    Attributes:
        prepared: What the backend has made of the options, with the prompt as it was typed.
        unknown_fields: What looks like a field of the prompt, and is none.
    """

    def __init__(self, backend: Backend, options: Options) -> None:
        decoding = dict(options.decoding)
        for name in decoding.keys() & {"prompt", "prepend"}:
            if not isinstance(decoding[name], str) or _NOT_TEXT.search(decoding[name]):
                raise ConfigError(f"--{name} must be text. If it comes from a file, save that as UTF-8.")
        if decoding.get("length", "long") == "short":
            del decoding["length"]
        if decoding.get("length", "long") != "long":
            raise ConfigError(f'the length must be "short" or "long", not {decoding["length"]!r}.')
        self._prepend: str = decoding.pop("prepend", "")
        self._prompt: str | None = decoding.get("prompt")
        self._backend, self._options = backend, replace(options, decoding=decoding)
        self.prepared = backend.prepare(self._options)
        self.unknown_fields: list[str] = _OTHER_FIELD.findall(self._prompt or "")

    def prompt_for(self, item: Item) -> str | None:
        """Fill in ``{name}``, the file's name less its extension, and ``{folder}``, the name of its folder.

        Raises:
            DataError: The picture has no such name.
        """

        def value(found: re.Match[str]) -> str:
            if found["escaped"]:
                return f"{{{found['escaped']}}}"
            if not (name := _names(item)[found["field"]]):
                raise DataError(f"{item.key}: the prompt has {found[0]}, and this picture has no {found['field']}.")
            return _NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", name)

        return self._prompt and _FIELD.sub(value, self._prompt)

    def prepared_for(self, prompt: str | None) -> Any:
        """Give the backend's options for the pictures that have this prompt."""
        if prompt == self._prompt:
            return self.prepared
        return self._backend.prepare(replace(self._options, decoding={**self._options.decoding, "prompt": prompt}))

    def prepended(self, caption: Caption) -> Caption:
        """Put the text before a caption and its alternatives, with a space unless it ends in white space."""
        if not self._prepend:
            return caption
        lead = self._prepend if self._prepend[-1].isspace() else f"{self._prepend} "
        # The text joins the first word, so that each word keeps its attention map.
        words = (lead + caption.words[0], *caption.words[1:]) if caption.words else ()
        alternatives = tuple(map(self.prepended, caption.alternatives))
        return replace(caption, text=lead + caption.text, words=words, alternatives=alternatives)


def as_literal(prompt: str) -> str:
    """Escape a prompt's fields, so that a model is asked exactly this."""
    return re.sub(r"\{(name|folder)\}", r"{\g<0>}", prompt)


def _names(item: Item) -> dict[str, str]:
    if not item.key.file:
        return {"name": PureWindowsPath(item.sent_as).stem, "folder": ""}  # It splits at either kind of slash.
    return {"name": item.key.file.stem, "folder": Path(absolute(item.key.file)).parent.name}
