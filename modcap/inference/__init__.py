"""Captioning: inputs become items, a backend gives their results, and writers keep those.

Nothing here imports torch or MMEngine, except the backend of modcap's own models.
"""

from modcap.inference.backends.base import BACKENDS, Backend
from modcap.inference.types import Caption, Key, Options
from modcap.inference.writers.base import WRITERS, Writer

__all__ = ["BACKENDS", "WRITERS", "Backend", "Caption", "Key", "Options", "Writer"]
