"""How much a captioner's captions differ. A model that says one sentence per scene can still score well."""

from collections.abc import Iterable, Sequence

from modcap.text.tokenizer import tokenize


def diversity(predictions: Sequence[str], training: Iterable[str]) -> dict[str, float]:
    """The shares of the predictions that are ``distinct``, and that are ``novel``: not word for word in training."""
    said = [tuple(tokenize(text)) for text in predictions]
    unseen = set(said).difference(tuple(tokenize(text)) for text in set(training))
    return {"distinct": len(set(said)) / len(said), "novel": sum(words in unseen for words in said) / len(said)}
