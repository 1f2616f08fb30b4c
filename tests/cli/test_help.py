import re

import pytest

from modcap.cli.commands import COMMANDS


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_shows_no_python_internals(cli, command):
    text = " ".join(cli(*command.split(), "--help").out.split())
    assert text.startswith("usage: modcap")
    assert re.findall(r"<\w+|0x[0-9a-f]+|%\(|type: |\b(?:null|None|False)\b", text) == []


def test_help_gives_the_defaults_that_are_values(cli):
    text = " ".join(cli("caption", "--help").out.split())
    assert "How many pixels neighbouring tiles share. (default: 0)" in text
