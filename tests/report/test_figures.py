import numpy as np
from PIL import Image

from modcap.inference.types import Attention
from modcap.report.figures import draw_attention


def test_dollar_signs_are_no_formula(tmp_path):
    attention = Attention(np.ones((3, 2, 2)), np.zeros((3, 0)), np.zeros((0, 4)))
    draw_attention(tmp_path / "a.png", Image.new("RGB", (8, 8)), "$5 #^_ $6", attention)
    assert Image.open(tmp_path / "a.png").width == 1000
