import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from modcap.inference.types import Attention
from modcap.report.figures import draw_attention


def test_dollar_signs_are_no_formula(tmp_path):
    attention = Attention(np.ones((3, 2, 2)), np.zeros((3, 0)), np.zeros((0, 4)))
    draw_attention(tmp_path / "a.png", Image.new("RGB", (8, 8)), "$5 #^_ $6", attention)
    assert Image.open(tmp_path / "a.png").width == 1000


def test_each_box_has_its_label_and_score_on_a_line_of_its_own(tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: (figures.append(figure), save(figure, *a, **k)))
    boxes, scores = np.array([[0, 0, 1, 1]] * 2), np.array([0.987, 0.5])
    attention = Attention(None, np.array([[0.2, 0.8]]), boxes, ("$dog #^_ $", "cat"), scores)
    draw_attention(tmp_path / "a.png", Image.new("RGB", (8, 8)), "pets", attention)
    first, second = figures[0].axes[1].texts
    assert (first.get_text(), second.get_text()) == ("cat 0.50", "$dog #^_ $ 0.99")
    assert not first.get_window_extent().overlaps(second.get_window_extent())
