"""Published test scores, to show beside a run's own."""

from modcap.errors import ConfigError, suggest

_NAMES = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")

# Tables 1 to 4 of the PCSFTr paper, x 100.
_ROWS = {
    "Baseline": {
        "UCM": (88.25, 83.20, 78.49, 73.81, 48.00, 82.99, 374.10, 53.46),
        "Sydney": (77.33, 68.92, 61.76, 55.21, 37.84, 70.37, 240.40, 42.46),
        "RSICD": (80.05, 69.44, 60.54, 53.10, 38.70, 69.54, 295.10, 50.55),
        "NWPU": (87.83, 79.52, 72.54, 66.60, 43.10, 76.44, 196.00, 29.36),
    },
    "Baseline_p": {
        "UCM": (89.40, 84.02, 79.02, 73.94, 47.62, 83.38, 374.20, 52.42),
        "Sydney": (78.24, 70.05, 63.01, 56.45, 38.54, 71.58, 249.90, 41.97),
        "RSICD": (79.74, 69.38, 60.60, 53.12, 38.60, 69.07, 290.50, 50.07),
        "NWPU": (88.18, 80.14, 73.38, 67.63, 43.98, 77.68, 201.40, 29.39),
    },
    "Baseline_c": {
        "UCM": (89.53, 84.03, 79.00, 73.95, 48.02, 84.39, 380.60, 52.66),
        "Sydney": (78.30, 69.78, 62.54, 55.93, 38.43, 70.76, 242.00, 41.90),
        "RSICD": (80.19, 69.69, 61.17, 53.99, 38.49, 69.76, 294.60, 50.34),
        "NWPU": (87.69, 79.61, 72.90, 67.27, 43.60, 76.82, 197.50, 29.39),
    },
    "Baseline_p+c": {
        "UCM": (88.43, 83.70, 79.49, 75.28, 48.50, 83.97, 384.90, 52.26),
        "Sydney": (78.27, 70.18, 63.19, 56.79, 39.42, 71.77, 249.50, 43.55),
        "RSICD": (80.15, 69.90, 61.18, 53.83, 38.91, 69.41, 295.20, 50.48),
        "NWPU": (87.93, 79.96, 73.32, 67.75, 43.99, 77.47, 199.70, 29.89),
    },
    "PCSFTr": {
        "UCM": (90.43, 86.25, 82.36, 78.42, 49.92, 86.01, 398.70, 55.24),
        "Sydney": (79.64, 71.82, 64.82, 58.52, 39.49, 72.65, 262.10, 45.22),
        "RSICD": (80.39, 70.26, 61.72, 54.42, 39.05, 70.21, 301.20, 51.06),
        "NWPU": (88.89, 81.13, 74.55, 69.01, 44.27, 78.04, 203.60, 29.89),
    },
}


def published_scores(method: str | None, dataset: str) -> dict[str, dict[str, float]]:
    """Give the paper's labelled row for a table of scores, or none if it has none for ``dataset``."""
    if method is None:
        return {}
    if method not in _ROWS:
        raise ConfigError(f'published: there are no scores of "{method}". {suggest(method, _ROWS)}')
    if dataset not in _ROWS[method]:
        return {}
    scores = {name: value / 100 for name, value in zip(_NAMES, _ROWS[method][dataset], strict=True)}
    return {f"{method}, published (test)": scores}
