"""Changes many captions at once. What is applied is exactly what was previewed."""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

from modcap.serve.review.items import CaptionError, Item, tidied
from modcap.serve.review.parts import Parts
from modcap.serve.review.store import Change, ConflictError, Store
from modcap.utils.console import printable

_EXAMPLES = 30
_KEPT_PREVIEWS = 8
# A letter or digit of a script that has spaces between its words. Thai, Japanese and Chinese have none.
_IN_A_WORD = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"


class Edit(NamedTuple):
    """Says what to do to each caption. ``text`` is what replaces ``find``, or what is added."""

    action: Literal["replace", "prepend", "append", "accept"]
    find: str = ""
    text: str = ""
    match_case: bool = False
    whole_words: bool = True

    def function(self) -> Callable[[str], str]:
        """Give the function that changes one caption. Text is not added to a caption that has it there already."""
        added = self.text.strip()
        match self.action:
            case "replace" if self.find:
                pattern = self._pattern(self.find)
                return lambda caption: pattern.sub(lambda _: self.text, caption)
            case "prepend" if added:
                begins = re.compile(_as_words(added))
                return lambda caption: caption if begins.match(caption) else _joined(self.text, caption)
            case "append" if added:
                ends = re.compile(_as_words(added) + r"\Z")
                return lambda caption: caption if ends.search(caption) else _joined(caption, self.text)
        return lambda caption: caption

    def description(self) -> str:
        find, text = printable(self.find), printable(self.text.strip())
        return {
            "replace": f"Replaced “{find}” with “{text}”" if text else f"Removed “{find}”",
            "prepend": f"Added “{text}” before the captions",
            "append": f"Added “{text}” after the captions",
            "accept": "Accepted many captions at once",
        }[self.action]

    def _pattern(self, text: str) -> re.Pattern[str]:
        pattern = _as_words(text) if self.whole_words else re.escape(text)
        return re.compile(pattern, re.NOFLAG if self.match_case else re.IGNORECASE)


class BulkEditor:
    """Previews an edit of many items, and applies it if asked."""

    def __init__(self, store: Store, parts: Parts) -> None:
        self._store, self._parts = store, parts
        self._previews: dict[str, tuple[list[Change], str]] = {}

    def preview(self, edit: Edit, items: Iterable[Item]) -> dict[str, Any]:
        """Count the items that would change, give the first few, and a ``token`` by which to apply the edit.

        Only accepting checks a caption. One that is edited stays as checked or as unchecked as it was.
        """
        function, changes, left = edit.function(), [], Counter[str]()
        examples: list[dict[str, Any]] = []
        for item in items:
            if not item.captions:
                left["with no caption"] += 1
                continue
            edited = list(map(function, item.captions))
            is_checked = item.is_checked or edit.action == "accept"
            if (edited, is_checked) == (item.captions, item.is_checked):
                continue
            try:
                captions = tidied(edited, item)
            except CaptionError:
                left["whose caption would have no word, or be too long"] += 1
                continue
            seen = None if item.is_conflict else item.given.captions  # A conflict is settled by a look at it alone.
            automatic = item.captions[0] if item.origin in ("model", "learned") else None
            changes.append(Change(item.id, captions, is_checked, item.revision, seen, automatic))
            if len(examples) < _EXAMPLES:
                where = {"name": printable(item.name), "window": item.window, "feature": self._parts.label(item)}
                examples.append(where | {"runs": list(_marked(item.captions, captions))})
        token = secrets.token_hex(8)
        self._previews = dict([*self._previews.items(), (token, (changes, edit.description()))][-_KEPT_PREVIEWS:])
        return {"token": token, "count": len(changes), "examples": examples, "left": left}

    def apply(self, token: str) -> dict[str, int]:
        """Apply a previewed edit. Count the items that it ``changed``, and those ``left`` as they changed meanwhile."""
        changes, description = self._previews.pop(token, ([], ""))
        if not changes:
            raise ConflictError("that preview is out of date, or was applied already. Look at the new one.")
        changed = self._store.change_many(changes, description)
        return {"changed": changed, "left": len(changes) - changed}


def _marked(before: list[str], after: list[str]) -> Iterator[tuple[Literal["kept", "removed", "added"], str]]:
    """Give captions, a line each, as runs of text that an edit keeps, removes or adds."""
    old, new = (re.findall(rf"{_IN_A_WORD}+|.", "\n".join(captions), re.DOTALL) for captions in (before, after))
    for kind, start, end, first, last in SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes():
        if kind != "insert":
            yield "kept" if kind == "equal" else "removed", "".join(old[start:end])
        if kind in ("insert", "replace"):
            yield "added", "".join(new[first:last])


def _as_words(text: str) -> str:
    """Give the pattern that finds ``text``, but not inside a longer word."""
    before = f"(?<!{_IN_A_WORD})" if re.match(_IN_A_WORD, text[0]) else ""
    after = f"(?!{_IN_A_WORD})" if re.match(_IN_A_WORD, text[-1]) else ""
    return before + re.escape(text) + after


def _joined(first: str, second: str) -> str:
    """Join two texts, with a space where a word would else run into what comes before it."""
    return f"{first} {second}" if re.match(_IN_A_WORD, second) and not first[-1].isspace() else first + second
