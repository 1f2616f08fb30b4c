"""A photo library's descriptions: as annotations, and corrected."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from modcap.data.annotations.reading import read_annotations
from modcap.data.xmp.library import ALT_TEXT_LIMIT, Description, Library, alt_text
from modcap.errors import DataError, MissingExtraError


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/test").mkdir(parents=True)
    for name in ("a.jpg", "b.jpg", "c.png", "d.jpg", "test/e.tif"):
        Image.new("RGB", (8, 8)).save(f"photos/{name}")


def test_a_partly_described_library_is_an_annotation_format(exiftool, capsys):
    exiftool("photos/a.jpg", "-XMP:Description=In the file.")
    exiftool("photos/a.jpg.XMP", "-XMP:Description=猫が二匹。\nOn a wall.")
    exiftool("photos/b.jpg", "-EXIF:ImageDescription=OLYMPUS DIGITAL CAMERA   ")
    exiftool("photos/c.png", "-XMP:Description-de=1.50")
    exiftool("photos/test/e.tif", "-IPTC:Caption-Abstract=Café")
    Path("photos/d.xmp").write_text("<x:xmpmeta")
    assert [(record.id, record.captions, record.split) for record in read_annotations(Path("photos"))] == [
        ("a.jpg", ("猫が二匹。\nOn a wall.",), None),
        ("b.jpg", (), None),
        ("c.png", ("1.50",), None),
        ("d.jpg", (), None),
        ("test/e.tif", ("Café",), "test"),
    ]
    assert "d.xmp is damaged" in " ".join(capsys.readouterr().err.split())


def test_text_sidecars_come_first_and_need_no_exiftool(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(MissingExtraError, match=r"has no annotation files.*needs ExifTool"):
        read_annotations(Path("photos"))
    Path("photos/a.txt").write_text("A cat.")
    assert read_annotations(Path("photos"))[0].captions == ("A cat.",)


def test_a_correction_goes_where_the_description_is_and_is_a_persons(exiftool):
    image = Path("photos/a.jpg")
    with Library() as library:
        photograph = library.read(image)
        library.merge(photograph, *library.places(photograph, sidecar=False, embed=True), "A cat.")
        stale = library.read(image)
        assert stale.description == Description("A cat.", image, is_generated=True)
        assert library.correct(stale, "A cat.") == [image]
        assert library.read(image).description == Description("A cat.", image, is_generated=False)
        with pytest.raises(DataError, match="changed by another program"):
            library.correct(stale, "A dog.")
        library.correct(library.read(image), "")
        assert not [tag for tag in exiftool(image) if "Description" in tag or "AltText" in tag]
        assert library.correct(library.read(image), "A dog.") == [Path("photos/a.jpg.xmp")]
        assert library.read(image).description.text == "A dog."


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a" * 250, "a" * 250),
        ("A cat sits on a wall. " * 20, ("A cat sits on a wall. " * 11).strip()),
        ("猫が塀に座る。" * 50, "猫が塀に座る。" * 35),
        ("Mr. " + "word " * 80, "Mr." + " word" * 49 + "…"),
        ("猫" * 251, "猫" * 249 + "…"),
    ],
    ids=range(5),
)
def test_alt_text_ends_at_a_sentence_or_a_word(caption, expected):
    assert alt_text(caption) == expected
    assert len(expected) <= ALT_TEXT_LIMIT
