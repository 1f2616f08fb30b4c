"""These functions change a model's search for one call."""

from collections.abc import Mapping
from typing import Any

from modcap.errors import ConfigError
from modcap.registry import SEARCHES
from modcap.utils.arguments import parameters

_SAMPLING = {"top_k", "top_p", "temperature"}
_BEAM = {"beam_size", "length_penalty"}
# For --length long. `benchmarks/invented_objects.py --choose` compares these with others.
LONG_PROMPT = "Write a detailed caption for this image."
_LONG_SEARCH = {"type": "BeamSearch", "beam_size": 1, "no_repeat_ngram": 5, "sentences": (3, 4), "max_length": 150}
_ALTERNATIVES = 3  # This counts the best caption too.


def with_options(spec: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Give the config of the search that ``options`` ask for. It keeps what it can of ``spec``, such as its lengths."""
    given = dict(options)
    if given.pop("length", None) == "long":
        spec = _LONG_SEARCH
    if given.pop("prompt", None) is not None:  # A model's fewest words are for its own prompt. An answer may be one.
        spec = {key: value for key, value in spec.items() if key != "min_length"}
    if "search" not in given and given.keys() & _SAMPLING and given.keys() & _BEAM:
        raise ConfigError("top-k, top-p and temperature sample, and so take no beam size or length penalty.")
    name = given.pop("search", None) or spec["type"]
    if name == spec["type"] and not given.keys() <= parameters(SEARCHES.find(spec, "search")).keys():
        if given.keys() & _SAMPLING:
            name = "Sampling"
        elif given.keys() & _BEAM:
            name = "BeamSearch"
    known = parameters(SEARCHES.find({"type": name}, "search"))
    result = {key: value for key, value in spec.items() if key in known} | given | {"type": name}
    if "max_length" in given and "min_length" in result and "min_length" not in given:
        result["min_length"] = min(result["min_length"], given["max_length"])
    if name == "BeamSearch" and "n_best" in given and "beam_size" not in given:
        result["beam_size"] = max(given["n_best"], result.get("beam_size", known["beam_size"].default))
    return result


def with_alternatives(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Make a search give the alternatives that it finds anyway. Its best caption stays the same."""
    known = parameters(SEARCHES.find(spec, "search"))
    for width in ("beam_size", "candidates"):
        if width in known and "n_best" in known:
            return {**spec, "n_best": min(_ALTERNATIVES, spec.get(width, known[width].default))}
    return dict(spec)
