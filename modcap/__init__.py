"""A plugin-based image-captioning toolkit on MMEngine."""

from typing import TYPE_CHECKING, Any

from modcap.errors import ModcapError

if TYPE_CHECKING:
    from modcap.inference.captioner import Captioner

__all__ = ["Captioner", "ModcapError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `modcap --help` should not pay.
    if name == "Captioner":
        from modcap.inference.captioner import Captioner

        return Captioner
    raise AttributeError(f"module 'modcap' has no attribute {name!r}")
