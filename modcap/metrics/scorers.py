"""Runs metrics on tokenised captions, on pycocoevalcap's names and scale, and measures the captions' diversity.

A scorer maps tokenised references and predictions, both keyed by image, to named scores. One that sets
``needs_images`` gets lists of the raw texts instead, and then their ``Images``.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from modcap.data.images.rendering import Rendering
from modcap.data.records import Record
from modcap.errors import ConfigError, DataError, suggest, summarize
from modcap.metrics.itemized import Itemized
from modcap.metrics.java import Captions, has_java
from modcap.metrics.overlap import (
    BLEU_SCORES,
    References,
    bleu,
    bleu_by_row,
    bleu_counts,
    cider_by_image,
    rouge_by_image,
)
from modcap.metrics.predictions import Images
from modcap.registry import METRICS
from modcap.text.tokenizer import tokenize


@METRICS.register_module()
class BLEU:
    """BLEU-1 to 4: the precision of n-grams over the whole split."""

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        counts = bleu_counts(references, predictions)
        return Itemized(bleu_by_row(counts), bleu(counts.sum(axis=0)))


@METRICS.register_module()
class ROUGE_L:
    """ROUGE-L: the longest common subsequence with a reference."""

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        return Itemized({"ROUGE_L": rouge_by_image(references, predictions)})


@METRICS.register_module()
class CIDEr:
    """CIDEr-D: agreement with the references on n-grams, weighted by their rarity in the split."""

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        if len(references) < 2:
            raise DataError(
                "CIDEr weighs an n-gram by how few images have it, so on one image it is always 0. "
                "Score more images, or choose other metrics."
            )
        return Itemized({"CIDEr": cider_by_image(references, predictions)})


@METRICS.register_module()
class Pycocoevalcap:
    """BLEU, ROUGE-L and CIDEr-D by pycocoevalcap's own code, which is slower. Each name ends in ``_coco``."""

    def __call__(self, references: Captions, predictions: Captions) -> dict[str, float]:
        from pycocoevalcap.bleu.bleu import Bleu
        from pycocoevalcap.cider.cider import Cider
        from pycocoevalcap.rouge.rouge import Rouge

        if not any(map(any, references.values())):
            raise DataError("pycocoevalcap cannot score references that have no word. Choose other metrics.")
        bleus, by_image = Bleu(4).compute_score(references, predictions, verbose=0)
        scores = dict(zip(BLEU_SCORES, zip(bleus, by_image, strict=True), strict=True))
        scores["ROUGE_L"] = Rouge().compute_score(references, predictions)
        scores["CIDEr"] = Cider().compute_score(references, predictions)
        return Itemized(
            {f"{name}_coco": each for name, (_, each) in scores.items()},
            {f"{name}_coco": float(total) for name, (total, _) in scores.items()},
        )


class Scorer:
    """Checks the metrics ``names`` now, and runs them later. By default: BLEU, ROUGE-L, CIDEr and METEOR with Java.

    ``best_by`` names a score that is needed too, to choose an epoch by.
    """

    def __init__(self, names: Sequence[str] | str | None = None, best_by: str | None = None) -> None:
        if names is None:
            names = default_metrics()
        elif isinstance(names, str):
            names = [names]
        registered = [_registered_name(name) for name in names]
        if best_by is not None:
            registered.append(_metric_of_score(best_by))
        self.metrics = {name: METRICS.build({"type": name}, "metrics") for name in dict.fromkeys(registered)}
        self.best_by = best_by

    @property
    def need_images(self) -> list[str]:
        """The metrics that look at the images."""
        return [name for name, metric in self.metrics.items() if getattr(metric, "needs_images", False)]

    @property
    def need_references(self) -> list[str]:
        return [name for name, metric in self.metrics.items() if getattr(metric, "needs_references", True)]

    def __call__(
        self, predictions: Sequence[str], references: Sequence[Sequence[str]], images: Images | None = None
    ) -> dict[str, float]:
        """Score raw text: one prediction and any number of references for each image."""
        scores = self.itemized(predictions, references, images)
        if self.best_by is not None and self.best_by not in scores:
            raise ConfigError(
                f'best_by: the metric "{self.best_by}" gives no score of that name: {summarize([*scores])}.'
            )
        return dict(scores)

    def of_records(
        self, predictions: Sequence[str], records: Sequence[Record], rendering: Rendering, device: str | None = None
    ) -> dict[str, float]:
        images = Images([record.image for record in records], rendering, device)
        return self(predictions, [record.captions for record in records], images)

    def itemized(
        self,
        predictions: Sequence[str],
        references: Sequence[Sequence[str]],
        images: Images | None = None,
        every_metric: bool = False,
    ) -> Itemized:
        """Score the split and each image. ``every_metric`` runs a metric that gives only totals on each image alone."""
        wanted, said = tokenized(predictions, references)
        totals, by_image = dict[str, float](), dict[str, Any]()
        for name, metric in self.metrics.items():
            arguments: tuple[Any, ...] = (wanted, said)
            if name in self.need_images:
                assert images is not None
                arguments = (references, predictions, images)
            scores = metric(*arguments)
            totals |= scores
            if isinstance(scores, Itemized):
                by_image |= scores.by_image
            elif every_metric:
                alone = [metric(*_of_one_image(image, *arguments)) for image in range(len(predictions))]
                by_image |= {key: [own[key] for own in alone] for key in scores}
        return Itemized(by_image, totals)


def default_metrics() -> list[str]:
    return ["BLEU", "METEOR", "ROUGE_L", "CIDEr"] if has_java() else ["BLEU", "ROUGE_L", "CIDEr"]


def tokenized(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[Captions, Captions]:
    """Tokenise references and predictions as scorers take them. Tokens hold none of METEOR's separators."""
    wanted = {image: [" ".join(tokenize(text)) for text in captions] for image, captions in enumerate(references)}
    said = {image: [" ".join(tokenize(text))] for image, text in enumerate(predictions)}
    return References(wanted, said), said


def display_name(score: str) -> str:
    return score.replace("Bleu_", "BLEU-").replace("ROUGE_", "ROUGE-")


def diversity(predictions: Sequence[str], training: Iterable[str]) -> dict[str, float]:
    """Give the shares of predictions that are ``distinct``, and ``novel``: not word for word in ``training``."""
    said = [tuple(tokenize(text)) for text in predictions]
    unseen = set(said).difference(tuple(tokenize(text)) for text in set(training))
    return {"distinct": len(set(said)) / len(said), "novel": sum(words in unseen for words in said) / len(said)}


def _of_one_image(image: int, references: Any, predictions: Any, images: Images | None = None) -> tuple[Any, ...]:
    """Cut a metric's arguments down to one image."""
    if images is None:
        return {image: references[image]}, {image: predictions[image]}
    return [references[image]], [predictions[image]], images._replace(files=[images.files[image]])


def _metric_of_score(score: str) -> str:
    """Name the metric that gives ``score``. They have the same name, except for BLEU's four scores."""
    known = dict.fromkeys(BLEU_SCORES, "BLEU")
    known |= {name: name for name, metric in METRICS.parts().items() if metric not in (BLEU, Pycocoevalcap)}
    if not isinstance(score, str) or score not in known:
        raise ConfigError(f'best_by: there is no score "{score}". {suggest(str(score), known)}')
    return known[score]


def _registered_name(name: str) -> str:
    """Find a metric's registered name from its own or a score's, in any case: ``bleu_4``, ``rouge-l``."""
    known = {option.lower(): option for option in METRICS.parts()}
    plain = name.lower().replace("-", "_")
    if found := known.get(plain) or known.get(plain.rstrip("_1234")):
        return found
    raise ConfigError(f'there is no metric "{name}". {suggest(name, known.values())}')
