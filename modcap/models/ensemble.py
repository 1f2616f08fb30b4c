"""An ensemble joins several captioners into one, which any search can decode."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from modcap.models.backbones.base import Backbone
from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import Decoder, State
from modcap.registry import BACKBONE_PARTS, DECODERS, ENCODERS, MODELS
from modcap.structures import Visual
from modcap.text.vocabulary import Vocabulary


class MixtureDecoder(Decoder):
    """Average the members' word probabilities. It reads the backbones' features, as each member has its own encoder."""

    def __init__(self, members: Iterable[tuple[nn.Module, Decoder]]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(map(nn.ModuleList, members))

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        return _log_mean([decoder(encoder(visual), tokens) for encoder, decoder in self.members])

    def start(self, visual: Visual) -> State:
        return _joined([decoder.start(encoder(visual)) for encoder, decoder in self.members])

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        steps = [decoder.step(State(*own), token) for (_, decoder), *own in zip(self.members, *state, strict=True)]
        return _log_mean([logits for logits, _ in steps]), _joined([own for _, own in steps])

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor | None:
        maps = [decoder.attention(encoder(visual), tokens) for encoder, decoder in self.members]
        return None if any(own is None for own in maps) else torch.stack(maps).mean(dim=0)


def _log_mean(logits: list[Tensor]) -> Tensor:
    return torch.stack(logits).float().log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))


def _joined(states: list[State]) -> State:
    return State([state.shared for state in states], [state.own for state in states])


@MODELS.register_module()
class Ensemble(CaptionModel):
    """Captioners with one vocabulary and the same frozen backbones, which vote on each word.

    Args:
        members: In a config, their prerequisites or model folders. In a model folder, their architectures.
    """

    part_arguments: ClassVar = BACKBONE_PARTS
    shared_arguments = ()
    decoder: MixtureDecoder

    def __init__(
        self,
        members: Sequence[Mapping[str, Any]],
        vocab_size: int,
        backbone: Backbone | None = None,
        regions: Backbone | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        grid_dim, region_dim = (None if part is None else part.dim for part in (backbone, regions))
        supplied = {"vocab_size": vocab_size, "vocabulary": vocabulary, "grid_dim": grid_dim, "region_dim": region_dim}
        mixture = MixtureDecoder(_encoder_and_decoder(member, supplied) for member in members)
        super().__init__(nn.Identity(), mixture, backbone, regions)


def joint_architecture(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Give the arguments of an ``Ensemble`` of models with these configs. It has the first one's backbones."""
    backbones = {name: members[0][name] for name in BACKBONE_PARTS if members[0].get(name)}
    return backbones | {"members": [{key: own.get(key) for key in ("dim", "encoder", "decoder")} for own in members]}


def _encoder_and_decoder(member: Mapping[str, Any], supplied: dict[str, Any]) -> tuple[nn.Module, Decoder]:
    supplied = supplied | {"dim": member.get("dim")}
    encoder = ENCODERS.build(member.get("encoder") or {}, "model.members.encoder", **supplied)
    return encoder, DECODERS.build(member.get("decoder"), "model.members.decoder", **supplied)
