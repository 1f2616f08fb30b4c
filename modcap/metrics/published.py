"""Published test scores, to show beside a run's own."""

from modcap.errors import ConfigError, suggest

_NAMES = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")

# Table 1 of the PCSFTr paper, x 100.
_ROWS = {
    "Baseline": {"UCM": (88.25, 83.20, 78.49, 73.81, 48.00, 82.99, 374.10, 53.46)},
    "Baseline_p": {"UCM": (89.40, 84.02, 79.02, 73.94, 47.62, 83.38, 374.20, 52.42)},
    "Baseline_c": {"UCM": (89.53, 84.03, 79.00, 73.95, 48.02, 84.39, 380.60, 52.66)},
    "Baseline_p+c": {"UCM": (88.43, 83.70, 79.49, 75.28, 48.50, 83.97, 384.90, 52.26)},
    "PCSFTr": {"UCM": (90.43, 86.25, 82.36, 78.42, 49.92, 86.01, 398.70, 55.24)},
}


def published_scores(method: str | None, dataset: str) -> dict[str, dict[str, float]]:
    """A labelled row for a table of scores, or none if the paper has none for ``dataset``."""
    if method is None:
        return {}
    if method not in _ROWS:
        raise ConfigError(f'published: there are no scores of "{method}". {suggest(method, _ROWS)}')
    if dataset not in _ROWS[method]:
        return {}
    scores = {name: value / 100 for name, value in zip(_NAMES, _ROWS[method][dataset], strict=True)}
    return {f"{method}, published (test)": scores}
