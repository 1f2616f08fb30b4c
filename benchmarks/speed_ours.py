"""modcap's side of speed.py."""

import torch
from speed_work import BEAM, DIM, DROPOUT, HEADS, IMAGES, LAYERS, SAMPLES, SIDE, STEPS, WORDS, Work
from timing import Job
from torch import nn
from torch.amp import GradScaler
from torch.nn.utils.rnn import pad_sequence

from modcap.data.batches import caption_rows
from modcap.engine.runner.optimizer import Updater
from modcap.models.backbones.base import Backbone
from modcap.models.caption import CaptionModel
from modcap.models.cpu import PackedWeights
from modcap.models.encoders.attention import Vanilla
from modcap.models.encoders.encoder import Encoder
from modcap.objectives.cross_entropy import CrossEntropy
from modcap.objectives.policy_gradient import SelfCritical
from modcap.objectives.rewards import CiderReward
from modcap.registry import DECODERS
from modcap.search.beam import BeamSearch
from modcap.structures import Batch, Visual, map_tensors
from modcap.text.vocabulary import END
from modcap.utils.devices import Compute


class _Stored(Backbone):
    def forward(self, pixels: torch.Tensor) -> Visual:
        return Visual(pixels, SIDE, SIDE)


class Ours:
    def __init__(self, work: Work, compute: Compute, lstm: bool, dim: int = DIM) -> None:
        self.work, self.compute = work, compute
        encoder = Encoder(
            dim, DIM, block=lambda: Vanilla(dim, HEADS), num_layers=0 if lstm else LAYERS, dropout=DROPOUT
        )
        spec = (
            {"type": "AttentionLSTM", "semantic_layers": 0} if lstm else {"type": "Transformer", "num_layers": LAYERS}
        )
        decoder = DECODERS.build(spec, dim=dim, grid_dim=DIM, vocab_size=WORDS, num_heads=HEADS, dropout=DROPOUT)
        decoder.classifier.bias.data[END] = -30
        self.model = CaptionModel(encoder, decoder, _Stored()).to(work.device)
        batch = Batch(torch.arange(IMAGES), _Stored()(work.features), None, *caption_rows(work.captions[:IMAGES]))
        self.batch = map_tensors(lambda x: x.to(work.device), batch)

    def train(self) -> Job:
        return update(self.model, CrossEntropy(), self.batch, self.compute)

    def self_critical(self) -> Job:
        objective = SelfCritical(self._reward(), "greedy", samples=SAMPLES, max_length=STEPS - 1)
        return update(self.model, objective, self.batch, self.compute)

    def beam(self) -> Job:
        search = BeamSearch(BEAM, max_length=STEPS - 1)  # The end token takes the last step.
        packed = PackedWeights(self.model.parameters())  # As a Captioner has.

        def job() -> None:
            with torch.no_grad(), self.compute.autocast(), packed.in_use():
                search(self.model.eval().decoder, self.model.encoder(self.batch.visual))

        return job

    def cider(self) -> Job:
        rows = [torch.tensor([*words, END]) for own in self.work.samples for words in own]
        reward, tokens = self._reward(), pad_sequence(rows, batch_first=True).to(self.work.device)
        return lambda: reward(self.batch, tokens)

    def _reward(self) -> CiderReward:
        return CiderReward(self.work.vocabulary, self.work.records).to(self.work.device)


def update(model: nn.Module, objective: nn.Module, batch: Batch, compute: Compute) -> Job:
    """Give the job that takes one training step."""
    updater = Updater(torch.optim.Adam([own for own in model.parameters() if own.requires_grad], 1e-6, fused=True))
    updater.scaler = GradScaler(compute.device.type, enabled=compute.precision == "fp16")

    def job() -> None:
        with compute.autocast():
            terms = objective(model.train(), batch)
        updater.update_params(sum(term for name, term in terms.items() if "loss" in name))

    return job
