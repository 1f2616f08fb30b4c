"""Chooses the device and the precision."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from modcap.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}
CPU: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # An older torch does not tell.


def pick_device(name: str | None = None, make_current: bool = False) -> torch.device:
    """Give the device ``name``; by default a CUDA GPU if there is one, and else the CPU.

    Training asks to ``make_current`` a GPU, as pinned memory, the loss scaler and the random state follow that one.
    """
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f'the device "{name}" is not available here. Try --device cpu.') from error
    if make_current and device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def hardware(device: torch.device) -> str:
    """Name the GPU, or the CPU with its number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    threads = torch.get_num_threads()
    return f"{CPU.get('cpu_name', 'CPU')}, {threads} {'thread' if threads == 1 else 'threads'}"


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move ``tensor`` from the CPU to ``device``. A plain copy would wait until a GPU has done all its queued work."""
    pinned = device.type == "cuda"
    return (tensor.pin_memory() if pinned else tensor).to(device, non_blocking=pinned)


def check_precision(precision: str) -> None:
    if precision not in (*_DTYPES, "auto"):
        raise ConfigError(f'precision: expected "fp32", "bf16", "fp16", "int8" or "auto", not {precision!r}.')


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Keep attention from cuDNN, which torch prefers on newer GPUs.

    cuDNN builds a plan for each new shape, and nearly every step of a search has one.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@dataclass(frozen=True)
class Compute:
    """Says where the arithmetic runs, and in which precision.

    ``int8`` is for frozen networks on a CPU, and leaves all else in fp32. ``auto`` is that on a CPU, and else fp32.
    """

    device: torch.device
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if self.precision == "auto":
            object.__setattr__(self, "precision", "int8" if self.device.type == "cpu" else "fp32")
        if self.precision == "int8" and self.device.type != "cpu":
            raise ConfigError("int8 runs on a CPU. Add --device cpu, or on a GPU take --precision bf16.")

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Compute in the precision. A GPU is also made this thread's current one, as some kernels assume."""
        # Before torch 2.11, autocast reuses a weight's 16-bit copy from under `no_grad`, such as sampling's, in the
        # loss, and no gradient then reaches that weight. So copies are only kept where nothing learns.
        keeps_copies = not torch.is_grad_enabled()
        is_reduced = self.dtype != torch.float32
        with (
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),  # -1 changes nothing.
            torch.autocast(self.device.type, self.dtype, enabled=is_reduced, cache_enabled=keeps_copies),
            _without_cudnn_attention() if self.device.type == "cuda" else nullcontext(),
        ):
            yield

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move ``tensor`` from the CPU to the device, with no wait."""
        return send(tensor, self.device)
