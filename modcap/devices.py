"""Choosing the device and the precision."""

from dataclasses import dataclass

import torch

from modcap.errors import ConfigError


def pick_device(name: str | None = None) -> torch.device:
    """The device ``name``; by default a CUDA GPU if there is one, and else the CPU."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f'the device "{name}" is not available here. Try --device cpu.') from error


@dataclass(frozen=True)
class Compute:
    """Where the arithmetic runs, and in which precision."""

    device: torch.device
    precision: str = "fp32"

    def __post_init__(self) -> None:
        if self.precision not in ("fp32", "bf16"):
            raise ConfigError(f'precision: expected "fp32" or "bf16", not {self.precision!r}.')

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")
