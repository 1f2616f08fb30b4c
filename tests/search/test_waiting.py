"""What would make the host wait for a GPU, counted on any device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modcap.registry import DECODERS
from modcap.search.beam import BeamSearch
from modcap.search.sampling import Sampling
from modcap.structures import Visual

aten = torch.ops.aten


class Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket
        masks = name in (aten.index, aten.index_put_) and any(
            x is not None and x.dtype == torch.bool for x in arguments[1]
        )
        self.count += masks or name in (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("name", ["SemanticTransformer", "AttentionLSTM"])
@pytest.mark.parametrize(
    ("search", "options"),
    [(BeamSearch, {"beam_size": 1}), (BeamSearch, {"no_repeat_ngram": 2}), (Sampling, {"top_k": 5, "top_p": 0.9})],
)
def test_a_step_waits_only_for_its_stop_check(name, search, options):
    decoder = DECODERS.build({"type": name}, dim=16, vocab_size=30, grid_dim=16).eval()
    counts = []
    for words in (4, 9):
        with Waits() as waits:
            search(min_length=words, max_length=words, **options)(decoder, Visual(torch.randn(2, 4, 16), 2, 2))
        counts.append(waits.count)
    assert counts[1] - counts[0] == 9 - 4
