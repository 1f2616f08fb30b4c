"""Runs a modcap command, or says how to install modcap."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path


def launch(command: str) -> None:
    if not all(map(find_spec, ("modcap", "jsonargparse", "mmengine"))):
        checkout = Path(__file__).resolve().parents[1]
        install = shlex.join([sys.executable, "-m", "pip", "install", "-e", str(checkout)])
        sys.exit(f"error: modcap is not installed for this Python. Install it with:\n\n    {install}")

    from modcap.cli import main

    main([command, *sys.argv[1:]])
