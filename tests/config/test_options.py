import pytest

from modcap.config.options import parse_options
from modcap.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, None) for text in ("null", "NULL", "~", "None")),
        ("{weights: null, b: ~, c: None, d: }", dict.fromkeys(["weights", "b", "c", "d"])),
        (
            '{"weights": null, "name": "null", "size": "7", "on": true}',
            dict(weights=None, name="null", size="7", on=True),
        ),
        ("[null, 'null', [~, 1e-3]]", [None, "null", [None, 0.001]]),
        ("null,'null',(1, null)", [None, "null", (1, None)]),
        ("[(1, 2), None]", [(1, 2), None]),
        ("'[a,b]'", ["a", "b"]),
        ("a,", ["a"]),
        ("()", ()),
        *((f"'{text}'", text) for text in ("null", "None", "7", "Describe it, briefly")),
        *((text, text) for text in ("", "none", "nullable", "~/data", "my photos/a (2).csv", "it's", "${a.b}")),
    ],
)
def test_a_value_has_the_type_that_it_was_written_as(text, value):
    assert parse_options([f"key={text}"]) == {"key": value}


@pytest.mark.parametrize("text", ["(1,2", "[1,2", "{a: 1", "a,b]"])
def test_unmatched_brackets_are_named(text):
    with pytest.raises(ConfigError, match=r"key: the brackets or quotes .* do not match"):
        parse_options([f"key={text}"])
