import pytest

from modcap.data.annotations.reading import read_annotations
from modcap.errors import DataError


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def test_each_line_of_a_sidecar_is_a_caption(tmp_path, capsys):
    texts = {"a.txt": "\ufeffA boat.\r\n\r\n A ship, moored. \r\n", "v1.2.TXT": "小船", "x/a.png.txt": "A roof."}
    images = dict.fromkeys(["a.JPG", "v1.2.png", "x/a.png", "x/a.jpg", "._a.JPG", ".cache/a.png"], "")
    write(tmp_path, texts | images | {"README.txt": "About"})
    assert {record.id: record.captions for record in read_annotations(tmp_path)} == {
        "a.JPG": ("A boat.", "A ship, moored."),
        "v1.2.png": ("小船",),
        "x/a.jpg": (),
        "x/a.png": ("A roof.",),
    }
    assert "no image (1): README.txt" in capsys.readouterr().err


def test_a_caption_file_serves_an_image_that_has_no_txt(tmp_path, capsys):
    texts = {"a.caption": "A boat.", "b.png.CAPTION": "A roof.", "c.txt": "A lake.", "c.caption": "A pond."}
    write(tmp_path, texts | dict.fromkeys(["a.png", "b.png", "c.png"], ""))
    assert [record.captions for record in read_annotations(tmp_path)] == [("A boat.",), ("A roof.",), ("A lake.",)]
    said = capsys.readouterr().err
    assert "have a .txt too (1)" in said
    assert "no image" not in said


def test_sidecars_may_lie_in_a_folder_of_their_own_with_splits(tmp_path):
    write(tmp_path, {"texts/train/1.txt": "A", "texts/valid/1.txt": "B", "photos/train/1.png": "", "disk/1.png": ""})
    (tmp_path / "photos/valid").symlink_to(tmp_path / "disk")
    (tmp_path / "photos/loop").symlink_to(tmp_path / "photos")
    assert [record[1:4] for record in read_annotations(tmp_path / "texts", tmp_path / "photos")] == [
        (tmp_path / "photos/train/1.png", ("A",), "train"),
        (tmp_path / "photos/valid/1.png", ("B",), "val"),
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a.jpg", "a.png", "a.txt"], "could belong to a.jpg or a.png"), (["a.png", "b.txt"], "no .txt or .caption file")],
)
def test_a_folder_that_cannot_be_paired_says_why(tmp_path, names, message):
    write(tmp_path, dict.fromkeys(names, "A boat."))
    with pytest.raises(DataError, match=message):
        read_annotations(tmp_path)


def test_a_folder_of_images_that_is_not_there_is_named(tmp_path):
    write(tmp_path, {"a.txt": "A boat."})
    with pytest.raises(DataError, match=r"like an image in .*photos"):
        read_annotations(tmp_path, tmp_path / "photos")
