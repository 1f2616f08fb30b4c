"""Loading a ``transformers`` network's published weights: all of them, and no code."""

from pathlib import Path
from typing import Any

from modcap.errors import DataError, some


def from_pretrained(network_class: Any, folder: Path, name: str, **options: Any) -> Any:
    """Load the safetensors in ``folder``. ``transformers`` would give random values to any weights that they lack."""
    from transformers import logging

    logging.set_verbosity_error()  # It would list the weights of the model's other parts as unexpected.
    logging.disable_progress_bar()
    network, report = network_class.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise DataError(f"{name} lacks weights: {some(missing, 3)}. Choose another model.")
    return network
