import pytest
import torch
import torch.nn.functional as F

from modcap.data.batches import caption_rows
from modcap.models.decoders.transformer import SemanticTransformer
from modcap.objectives.cross_entropy import cross_entropy
from modcap.structures import Batch, map_tensors
from modcap.testing import random_visual
from modcap.text.vocabulary import END, START


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_shared_images_and_merged_repeats_equal_one_pair_at_a_time(smoothing):
    decoder, visual = SemanticTransformer(32, 9).eval(), random_visual(2)
    captions = [[[4, 5, 6], [7], [4, 5, 6], [8, 8]], [[5, 4]]]
    batch = Batch(torch.arange(2), visual, None, *caption_rows(captions))
    assert batch.weights.tolist() == [2, 1, 1, 1, 0, 0]

    logits, targets = [], []
    for image, own in enumerate(captions):
        for words in own:
            logits.append(
                decoder(map_tensors(lambda x, i=image: x[i, None], visual), torch.tensor([[START, *words]]))[0]
            )
            targets += [*words, END]
    expected = F.cross_entropy(torch.cat(logits), torch.tensor(targets), label_smoothing=smoothing)
    torch.testing.assert_close(cross_entropy(decoder, visual, batch, smoothing), expected)
