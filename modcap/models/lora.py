"""Low-rank adaptation (Hu et al. 2022): tuning a language model by small matrices beside its frozen ones."""

from torch import nn

from modcap.errors import require
from modcap.models.decoders.language_model import LanguageModel


class LoRA:
    """The config's ``lora``: adapters on every linear layer of the language model. It needs the ``hf`` extra.

    Args:
        rank: The inner width of each adapter.
        alpha: An adapter's output is scaled by ``alpha / rank``; by default 2.
        dropout: On each adapter's input.
    """

    def __init__(self, decoder: nn.Module, rank: int = 16, alpha: float | None = None, dropout: float = 0.0) -> None:
        if not isinstance(decoder, LanguageModel):
            raise ValueError(f"it adapts a LanguageModel, not a {type(decoder).__name__}. Set lora=None.")
        if rank < 1 or not 0 <= dropout < 1:
            raise ValueError("expected rank >= 1 and 0 <= dropout < 1.")
        require("hf", "LoRA")
        self.decoder = decoder
        self.settings = {"r": rank, "lora_alpha": 2 * rank if alpha is None else alpha, "lora_dropout": dropout}

    def attach(self) -> None:
        """Freeze the language model, and add the adapters to it."""
        from peft import LoraConfig, LoraModel

        self.decoder.classifier.requires_grad_(False)
        self._adapted = LoraModel(
            self.decoder.network, LoraConfig(target_modules="all-linear", **self.settings), "default"
        )

    def merge(self) -> None:
        """Add what the adapters have learned to the weights, which leaves a plain model of the first size."""
        self._adapted.merge_and_unload()
