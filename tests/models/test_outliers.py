import torch
import torch.nn.functional as F

from modcap.models.outliers import OutlierDetector
from modcap.structures import Visual


def near(centre, count):
    return F.normalize(centre + 0.1 * torch.randn(count, len(centre)), dim=-1)


def test_few_like_images_are_flagged_and_all_unlike_ones_even_when_training_has_copies(tmp_path):
    here, elsewhere = torch.eye(16)[:2]
    OutlierDetector.fit(near(here, 300).repeat(2, 1), near(here, 5)).save(tmp_path)
    outlier_detector = OutlierDetector.load(tmp_path)
    like, unlike = (
        outlier_detector.unfamiliar(Visual(near(centre, 500)[:, None], 1, 1)) for centre in (here, elsewhere)
    )
    assert 0 < sum(like) <= 15
    assert all(unlike)
