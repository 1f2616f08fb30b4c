"""``--prepend``, ``--length``, and a prompt's ``{name}`` and ``{folder}``, with any backend."""

from pathlib import Path

import pytest
from PIL import Image

from modcap import Captioner, ModcapError
from modcap.inference import Backend, Caption
from modcap.inference.call import as_literal


class Echo(Backend):
    decoding_options = ("prompt",)

    def __init__(self):
        self.batches = []

    def identity(self):
        return "echo"

    def caption(self, pictures, options):
        self.batches.append(len(pictures))
        return dict.fromkeys(pictures, Caption(options.decoding.get("prompt", "A cat.")))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [Path("Rome/-forum.v2.png"), Path("京都/{folder}.png"), Path("Rome/arch.png")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(path)
    return paths


def said(images, backend=None, **options):
    return [caption.text for caption in Captioner(backend or Echo()).caption(images, **options)]


def test_each_picture_is_asked_with_its_own_names(files, monkeypatch):
    assert said(files, prompt="{name} in {folder}") == ["-forum.v2 in Rome", "{folder} in 京都", "arch in Rome"]
    assert said(files, backend := Echo(), prompt="{folder}") == ["Rome", "京都", "Rome"]
    assert backend.batches == [2, 1]
    monkeypatch.chdir("Rome")
    assert said("arch.png", prompt="{folder}") == ["Rome"]


def test_other_braces_stay(files, capsys):
    prompt = 'Give {"a": {}} for {{name}} and {filename}'
    assert said(files[0], prompt=prompt) == ['Give {"a": {}} for {name} and {filename}']
    assert capsys.readouterr().err.startswith("{filename} in the prompt stays as it is")


@pytest.mark.parametrize("prompt", ["{name}", "{{folder}}", "{{name}", "{name}}", "{{{name}}}"])
def test_an_escaped_prompt_is_asked_as_it_is(files, prompt):
    assert said(files[0], prompt=as_literal(prompt)) == [prompt]


def test_a_picture_in_memory_has_no_name():
    with pytest.raises(ModcapError, match=r"the prompt has \{name\}, and this picture has no name"):
        said(Image.new("RGB", (8, 8)), prompt="{name}")


@pytest.mark.parametrize(
    ("text", "caption"),
    [("ohwx,", "ohwx, A cat."), ("ohwx, ", "ohwx, A cat."), ("-Ünï  {name}\n", "-Ünï  {name}\nA cat."), ("", "A cat.")],
)
def test_prepended_text_stays_as_typed(files, text, caption):
    assert said(files[0], prepend=text) == [caption]


def test_standing_options_change_the_identity_unless_they_are_the_default():
    captioner = Captioner(Echo())
    assert captioner.with_decoding(length="short", prompt=None).identity() == captioner.identity()
    assert captioner.with_decoding(prepend="ohwx").identity() != captioner.identity()


def test_a_trained_model_never_sees_prepended_text(trained, scenes):
    captioner, options = Captioner.load(trained, device="cpu"), {"n_best": 2, "attention": True}
    (plain,) = captioner.caption(scenes.test[0].image, **options)
    (led,) = captioner.caption(scenes.test[0].image, prepend="Ohwx_1", length="short", **options)
    assert (led.text, led.confidence) == (f"Ohwx_1 {plain.text}", plain.confidence)
    assert led.alternatives[0].text == f"Ohwx_1 {plain.alternatives[0].text}"
    assert (" ".join(led.words), len(led.words)) == (led.text, len(led.attention.grid))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": "long"}, "takes no --length"),
        ({"length": "Long"}, '"short" or "long"'),
        ({"prepend": b"caf\xe9".decode(errors="surrogateescape")}, "UTF-8"),
    ],
)
def test_a_wrong_option_is_refused(files, options, message):
    with pytest.raises(ModcapError, match=message):
        said(files, **options)
