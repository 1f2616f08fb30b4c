"""A learned prompt is a small change to the embeddings of a prompt's tokens (prompt tuning; Lester et al. 2021)."""

from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
from torch import Tensor

from modcap.errors import suggest
from modcap.utils.files import atomic

SHIPPED = Path(__file__).with_name("prompts")


class LearnedPrompt(NamedTuple):
    """A learned prompt as the package ships it.

    Attributes:
        offsets: ``(tokens, dim)``, which are added to the embeddings of the prompt's last tokens.
        learned_on: ``LanguageModel.prompt_fingerprint`` of the weights and the text that it was learned on.
        credit: Where its training captions came from, with their licence.
    """

    offsets: Tensor
    learned_on: str
    credit: str

    @classmethod
    def shipped(cls, name: str) -> Self:
        files = {file.stem: file for file in SHIPPED.glob("*.safetensors")}
        if name not in files:
            raise ValueError(f'there is no learned prompt "{name}". {suggest(name, files)}')
        with safetensors.safe_open(files[name], "pt") as file:
            return cls(file.get_tensor("offsets").float(), **file.metadata())

    def save(self, file: Path) -> None:
        notes = {"learned_on": self.learned_on, "credit": self.credit}
        with atomic(file) as partial:
            partial.write_bytes(safetensors.torch.save({"offsets": self.offsets.detach().half()}, notes))
