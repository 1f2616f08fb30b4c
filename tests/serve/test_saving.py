"""The review starts from the captions that people have, and gives them back only when asked."""

import openpyxl
import pytest

from modcap.errors import ConfigError, DataError
from modcap.serve.review import sources
from modcap.serve.settings import Settings


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith("modcap-review.db")}


def test_a_folder_alone_is_served_with_no_model_and_a_model_alone_with_no_folder(colours, model):
    folder = colours("a.png")
    assert (Settings(str(folder)).model, Settings(str(folder)).folder) == (None, folder)
    assert (Settings(str(model)).model, Settings(str(model)).folder) == (str(model), None)
    for flags, reason in [
        ({"prompt": "Say"}, "would need a model"),
        ({"captions": folder / "none.csv"}, "does not exist"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            Settings(str(folder), **flags)
    with pytest.raises(ConfigError, match="name a folder"):
        Settings()


def test_the_command_takes_a_folder_alone_and_the_flags_of_a_table(cli, colours, monkeypatch):
    monkeypatch.setattr("modcap.serve.server.serve", (served := []).append)
    folder = colours("a.png")
    (folder / "a.csv").touch()
    cli("serve", folder, "--captions", folder / "a.csv", "--columns", "caption=words", "--tile", "100m")
    assert served == [
        Settings(
            None,
            folder,
            captions=folder / "a.csv",
            columns={"caption": "words"},
            tile="100m",
            loading=served[0].loading,
        )
    ]


def test_sidecars_are_shown_and_only_the_changed_ones_are_written_when_asked(start, colours):
    folder = colours("a.png", "b.png", "c.png", "d.png", "d.jpg")
    (folder / "a.txt").write_bytes("\ufeffone\r\n\r\ntwo  words".encode())
    (folder / "b.png.caption").write_text("stays  as it is\n")
    before, client = contents(folder), start(folder, model=None)
    a, b, c, d, _ = client.find()
    assert [(i["captions"], i["source"]) for i in (a, b, c)] == [
        (["one", "two  words"], "a.txt"),
        (["stays  as it is"], "b.png.caption"),
        ([], None),
    ]
    for item, captions in [(a, ["1", "two  words", "a\nthird"]), (b, b["captions"]), (c, ["new"]), (d, ["a JPEG"])]:
        assert client.check(item, *captions).ok
    assert (client.plan()["names"], client.plan()["new"], contents(folder)) == (
        ["a.txt", "c.txt", "d.jpg.txt"],
        2,
        before,
    )
    assert client.save_to_files()["written"] == 3
    written = {"a.txt": "\ufeff1\r\ntwo  words\r\na third".encode(), "c.txt": b"new\n", "d.jpg.txt": b"a JPEG\n"}
    assert (contents(folder), client.plan()["files"]) == (before | written, 0)
    assert client.upload(b"").status_code == 404


def test_a_model_captions_the_others_first_and_its_captions_outlast_a_start_without_it(serving, colours, shades):
    folder = colours("a.png", "b.png")
    (folder / "a.txt").write_text("mine\n")
    shades.allowed = 1
    with serving(folder, model=shades) as client:
        client.until(lambda progress: progress["waiting"] == 1)
        assert [item["caption"] for item in client.find()] == [None, "shade 0 150 0"]
        shades.allowed = 1
        client.captioned()
        assert client.plan()["files"] == 0
    with serving(folder, model=None) as client:
        found = [(item["captions"], item["origin"], item["caption"]) for item in client.find()]
    assert found == [(["mine"], "file", "shade 150 0 0"), (["shade 0 150 0"], "model", "shade 0 150 0")]


@pytest.mark.parametrize("in_a_table", [False, True])
def test_a_caption_that_was_edited_elsewhere_is_shown_and_never_overwritten(serving, colours, in_a_table):
    folder = colours("a.png", "b.png", "c.png")

    def files(**captions):
        if in_a_table:
            return {"all.csv": "image,caption\n" + "".join(f"colours/{n}.png,{text}\n" for n, text in captions.items())}
        return {f"{name}.txt": f"{text}\n" for name, text in captions.items()}

    def write(**captions):
        for name, text in files(**captions).items():
            (folder / name).write_text(text)

    def hold(**captions):
        return all((folder / name).read_text() == text for name, text in files(**captions).items())

    write(a="old", b="old", c="old")
    flags = {"model": None, "captions": folder / "all.csv" if in_a_table else None}
    with serving(folder, **flags) as client:
        a, b, c = client.find()
        client.check(a, "mine")
        client.check(b, "mine")
        agreed = client.plan()
        write(a="theirs", b="old", c="theirs")
        assert client.post("api/files", json={"form": "text", "token": agreed["token"]}).status_code == 409
        assert (client.check(c, "blind").status_code, hold(a="theirs", b="old", c="theirs")) == (409, True)
    with serving(folder, **flags) as client:
        client.change_many("append", text="!", query={"words": "a.png"})  # That is no look at the file.
        (conflict,) = client.plan()["conflicts"]
        assert (conflict["given"], conflict["own"]) == (["theirs"], ["mine!"])
        client.save_to_files()
        assert hold(a="theirs", b="mine", c="theirs")
        client.check(conflict, "mine after all")
        client.save_to_files()
        assert hold(a="mine after all", b="mine", c="theirs")


def test_a_sidecar_that_is_edited_at_the_last_moment_is_left(start, colours, monkeypatch):
    client = start(folder := colours("a.png"), model=None)
    client.check(client.find()[0], "mine")
    write = sources._write_text
    monkeypatch.setattr(sources, "_write_text", lambda path, item: (path.write_text("theirs"), write(path, item)))
    assert "just been edited" in client.save_to_files()["failures"][0]
    assert (folder / "a.txt").read_text() == "theirs"


def test_a_sidecar_that_cannot_be_read_is_named_and_never_written(start, colours, tmp_path):
    folder = colours("a.png", "b.png", "c.jpg", "c.png", "d.png")
    (folder / "a.txt").write_bytes("café".encode("latin-1"))
    (tmp_path / "outside.txt").write_text("not of this folder")
    (folder / "b.txt").symlink_to(tmp_path / "outside.txt")
    (folder / "c.txt").write_text("whose?")
    (folder / "d.txt").write_text("a novel " * 40_000)
    client = start(folder, model=None)
    for item, reason in zip(client.find(), ["UTF-8", "outside", "several", "several", "no caption"], strict=True):
        assert (item["captions"], reason in item["source_error"]) == ([], True)
        client.check(item, "mine")
    assert (client.plan()["files"], client.plan()["problem_count"]) == (0, 5)


def test_a_table_gets_rows_for_new_images_and_keeps_those_of_others(start, colours, tmp_path):
    folder, table = colours("a.png", "sub/b.png"), tmp_path / "captions.csv"
    table.write_text(before := "pic,words,score\ncolours/gone.png,kept,1\ncolours/a.png,old,2\n")
    with pytest.raises(DataError, match="--columns"):
        start(folder, model=None, captions=table)
    client = start(folder, model=None, captions=table, columns={"image": "pic", "caption": "words"})
    assert "gone.png" in client.get("api/progress").json()["source"]["note"]
    for item in client.find():
        client.check(item, f"not {item['captions']}")
    client.save_to_files()
    assert table.read_text() == before.replace("old", "not ['old']") + "colours/sub/b.png,not [],\n"


def test_rows_that_were_never_shown_are_not_replaced(start, colours, tmp_path):
    before = "image,caption\ncolours/a.png,one\ncolours/b.png,unseen\nold/colours/b.png,unseen too\n"
    (table := tmp_path / "captions.csv").write_text(before)
    client = start(colours("a.png", "b.png"), model=None, captions=table)
    assert client.shown()["b.png"] == []
    client.check(client.find()[1], "mine")
    client.save_to_files()
    assert table.read_text() == before + "b.png,mine\n"


def test_lines_that_were_put_in_another_order_elsewhere_are_an_edit(start, colours):
    client = start(folder := colours("a.png"), model=None)
    client.check(client.find()[0], "one", "two")
    client.save_to_files()
    (folder / "a.txt").write_text("two\none\n")
    (conflict,) = client.plan()["conflicts"]
    client.check(conflict, "three")
    assert (client.save_to_files()["written"], (folder / "a.txt").read_text()) == (1, "three\n")


def test_a_caption_that_a_workbook_gets_at_its_end_counts_as_saved(start, colours, tmp_path):
    book = openpyxl.Workbook()
    for row in (["image", "caption"], ["a.png", "one"], ["a.png", "three"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    client = start(colours("a.png"), model=None, captions=tmp_path / "a.xlsx")
    client.check(client.find()[0], "one", "two", "three")
    assert client.save_to_files()["written"] == 1
    assert client.plan()["files"] == client.plan()["conflict_count"] == 0


def test_sidecars_may_lie_in_another_folder(start, colours, tmp_path):
    (texts := tmp_path / "texts").mkdir()
    (texts / "a.txt").write_text("old\n")
    client = start(colours("a.png", "sub/b.png"), model=None, captions=texts)
    client.check(client.find()[1], "new")
    client.save_to_files()
    assert (client.shown()["a.png"], (texts / "sub" / "b.txt").read_text()) == (["old"], "new\n")


def test_xmp_descriptions_go_back_where_they_were_and_the_picture_keeps_its_check(start, colours, exiftool):
    folder = colours("a.jpg", "b.jpg", "c.jpg")
    exiftool(folder / "a.jpg", "-XMP-dc:Description=inside\nthe file", "-XMP:Rating=4")
    exiftool(folder / "b.jpg.xmp", "-XMP-dc:Description=beside", "-XMP:Rating=2")
    client = start(folder, model=None)
    client.until(lambda progress: progress["source"]["is_read"])
    a, b, c = client.find()
    assert [(i["captions"], i["source"]) for i in (a, b)] == [
        (["inside\nthe file"], "a.jpg"),
        (["beside"], "b.jpg.xmp"),
    ]
    assert client.check(b, "one", "two").status_code == 422
    for item, text in [(a, "still\ninside"), (b, "水"), (c, "new")]:
        client.check(item, text)
    assert client.save_to_files()["written"] == 3
    tags = [exiftool(folder / name) for name in ("a.jpg", "b.jpg.xmp", "c.jpg.xmp")]
    found = [(each["XMP-dc:Description"], each.get("XMP-xmp:Rating")) for each in tags]
    assert found == [("still\ninside", 4), ("水", 2), ("new", None)]
    assert [(item["id"], item["is_checked"]) for item in client.find()] == [(i["id"], True) for i in (a, b, c)]
    assert client.plan()["files"] == client.plan()["conflict_count"] == 0


def test_checks_outlast_embedding_between_two_starts(serving, colours, shades, exiftool, cli):
    folder = colours("a.jpg", "b.png", "c.tif")
    with serving(folder, model=shades) as client:
        for item in client.find():
            client.check(item, f"my {item['name']}")
        checked, before = client.shown(show="checked"), contents(folder)
    cli("caption", "stand-in:shades", folder, "--embed")
    assert all(content != before[name] for name, content in contents(folder).items())
    with serving(folder, model=None) as client:
        assert (client.shown(show="checked"), len(checked), client.find(show="changed")) == (checked, 3, [])


def test_without_exiftool_xmp_is_not_offered(start, colours):
    assert "needs ExifTool" in start(colours("a.png"), model=None).plan()["forms"]["xmp"]
