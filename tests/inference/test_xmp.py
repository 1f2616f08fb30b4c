"""--xmp and --embed, on files that are somebody's only copies. ExifTool, run afresh, reads back what was written."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from modcap.data.images.picture import Picture
from modcap.data.xmp.exiftool import ExifTool
from modcap.errors import DataError
from modcap.inference import BACKENDS, Backend, Caption
from modcap.inference.writers.xmp import XmpOutput, XmpSettings

DESCRIPTION, ALT_TEXT, KEYWORDS = "XMP-dc:Description", "XMP-iptcCore:AltTextAccessibility", "XMP-dc:Subject"
AWKWARD = '-all= "猫" &amp; <b>قطة</b>\n-execute\n  # кошка $a @b %f \\n 🐈'
SIDECAR = """<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:dc="http://purl.org/dc/elements/1.1/"
  xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/" xmlns:darktable="http://darktable.sf.net/"
  xmp:Rating="4" crs:Exposure2012="+0.35" darktable:history_end="2">
<darktable:history><rdf:Seq>
  <rdf:li darktable:num="0" darktable:operation="exposure" darktable:params="00000000c3f5a83e" darktable:multi_name=""/>
  <rdf:li darktable:num="1" darktable:operation="crop" darktable:params="gz11eJxjYIAA+/=" darktable:multi_name=""/>
</rdf:Seq></darktable:history>
<dc:subject><rdf:Bag><rdf:li>Cat</rdf:li></rdf:Bag></dc:subject>
</rdf:Description></rdf:RDF></x:xmpmeta>"""
KILLER = """
import os, signal, sys
from modcap.cli import main
from modcap.data.xmp.exiftool import ExifTool
from modcap.inference import BACKENDS, Backend, Caption

@BACKENDS.register_module("say")
class Say(Backend):
    identity = lambda self: ""
    caption = lambda self, pictures, options: dict.fromkeys(pictures, Caption("A cat."))

def die_halfway(self, file, changes, copy):
    copy.write(b"half")
    copy.flush()
    print(flush=True)
    input()
    os.kill(os.getpid(), signal.SIGKILL)

ExifTool.write_copy = die_halfway
main(sys.argv[1:])
"""


def draw(name, seed=0, **options):
    path = Path("photos", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 48, 3), dtype=np.uint8)).save(path, **options)
    return path


def files():
    return {str(path.relative_to("photos")): path.read_bytes() for path in Path("photos").rglob("*") if path.is_file()}


def without_ours(tags):
    """Leave out what modcap writes, and what only says where things lie in the file."""
    ours = (DESCRIPTION, ALT_TEXT, "XMP-modcap:Wrote", "XMP-x:XMPToolkit")
    return {tag: value for tag, value in tags.items() if tag not in ours and not tag.endswith(("Offsets", "Offset"))}


@pytest.fixture
def say(cli, exiftool, tmp_path, monkeypatch):
    """Runs a job on ``photos`` with a model that says ``text`` of every picture, and counts those in ``say.count``."""
    monkeypatch.chdir(tmp_path)

    class Say(Backend):
        def identity(self):
            return "say"

        def caption(self, pictures, options):
            run.count += len(pictures)
            run.meanwhile()
            return dict.fromkeys(pictures, Caption(run.text))

    def run(text, *flags, fails=False):
        run.text = text
        return " ".join(cli("caption", "say:it", "photos", *flags, fails=fails).err.split())

    run.count, run.meanwhile = 0, lambda: None
    monkeypatch.setattr(BACKENDS, "_parts", BACKENDS.parts() | {"say": Say})
    return run


@pytest.mark.parametrize("name", ["-猫 100%d.jpg", "#ночь\n-all=.png", "50%c/$قطة@.tif", " 고양이.heic"])
def test_a_caption_is_read_back_and_nothing_else_changes(say, exiftool, name):
    if name.endswith(".heic"):
        pytest.importorskip("pillow_heif")
    path = draw(name)
    exiftool(path, "-XMP:Rating=5", "-EXIF:Artist=Me", "-GPSLatitude=12.5", "-XMP:Subject=a", "-XMP:Subject=b")
    os.utime(path, ns=(10**18, 10**18))
    path.chmod(0o640)
    tags, pixels, content = exiftool(path), Picture(path).rgb.tobytes(), path.read_bytes()

    assert "Wrote 1 XMP sidecar." in say(AWKWARD, "--xmp")
    assert path.read_bytes() == content
    assert "Wrote into 1 image." in say(AWKWARD, "--embed")
    after, sidecar = exiftool(path), exiftool(f"{path}.xmp")
    assert [found[tag] for found in (after, sidecar) for tag in (DESCRIPTION, ALT_TEXT)] == [AWKWARD] * 4
    changed = {tag for tag in without_ours(tags | after) if tags.get(tag) != after.get(tag)}
    assert changed <= {"QuickTime:MediaData", "QuickTime:MediaDataSize"}  # A HEIC keeps its XMP among those.
    assert Picture(path).rgb.tobytes() == pixels
    assert (path.stat().st_mtime_ns, stat.S_IMODE(path.stat().st_mode)) == (10**18, 0o640)
    assert (sidecar["XMP-xmp:Rating"], sidecar[KEYWORDS]) == (5, ["a", "b"])
    assert set(files()) == {name, f"{name}.xmp"}
    assert "Kept 1 description that modcap wrote" in say("Another.", "--embed")


def test_a_long_caption_is_shortened_only_as_alt_text(say, exiftool):
    path = draw("a.jpg")
    say("A cat\0sits. " * 30, "--embed")
    tags = exiftool(path)
    assert (tags[DESCRIPTION], tags[ALT_TEXT]) == (("A cat sits. " * 30).strip(), ("A cat sits. " * 20).strip())


def test_sidecars_are_merged_under_every_usual_name(say, exiftool, write_raw):
    sidecars = ["a.jpg.xmp", "a.xmp", "B.XMP", "c.JPG.xmp", "d.dng.xmp"]
    for name in ("a.jpg", "b.jpg", "c.jpg", "e.tga"):
        draw(name)
    write_raw("photos/d.dng")
    for name in sidecars:
        Path("photos", name).write_text(SIDECAR)
    Path("photos/e.tga.xmp").touch()
    names, before = set(files()), without_ours(exiftool("photos/a.xmp"))
    say("A cat.", "--xmp")
    assert set(files()) == names
    assert all(b"A cat." in files()[name] for name in [*sidecars, "e.tga.xmp"])
    assert without_ours(exiftool("photos/a.xmp")) == before
    assert files()["a.xmp"].count(b"<darktable:operation>") == 2


def test_a_raw_file_is_never_written_and_shares_its_jpegs_caption(say, write_raw):
    draw("pair.JPG")
    draw("plain.bmp")
    for name in ("pair.dng", "alone.dng"):
        write_raw(f"photos/{name}", Image.new("RGB", (96, 64)))
    before = files()
    say("A cat.", "--embed")
    assert say.count == 3
    written = {name: content for name, content in files().items() if content != before.get(name)}
    assert set(written) == {"pair.JPG", "pair.xmp", "alone.xmp", "plain.bmp.xmp"}
    assert all(b"A cat." in content for content in written.values())


def test_a_raw_file_of_another_moment_does_not_get_the_jpegs_caption(say, exiftool, write_raw):
    exiftool(draw("a.jpg"), "-DateTimeOriginal=2020:01:01 10:00:00")
    write_raw("photos/a.dng")
    exiftool("photos/a.dng", "-DateTimeOriginal=2021:05:05 10:20:30")
    assert "a.dng was not taken when a.jpg was" in say("A cat.", "--xmp", fails=True)
    assert set(files()) == {"a.jpg", "a.jpg.xmp", "a.dng"}


def test_what_a_person_wrote_is_kept_wherever_it_is(say, exiftool, write_raw):
    places = ["XMP:Description", "XMP:Description-de", "EXIF:ImageDescription", "IPTC:Caption-Abstract"]
    for number, tag in enumerate(places):
        exiftool(draw(f"{number}.jpg"), f"-{tag}=MY FIRST DIGITAL CAMERA")
    text = b"tEXtDescription\0Mine"  # After the pixels, where ImageMagick puts it.
    png, chunk = draw("text.png").read_bytes(), (len(text) - 4).to_bytes(4) + text + zlib.crc32(text).to_bytes(4)
    Path("photos/text.png").write_bytes(png[:-12] + chunk + png[-12:])
    draw("pair.jpg")
    write_raw("photos/pair.dng")
    exiftool("photos/pair.xmp", "-XMP:Description=Mine")
    before = files()
    assert "Kept 6 descriptions that a person wrote" in say("A cat.", "--xmp", "--embed", "--overwrite")
    assert say.count == 0
    say("A cat.", "--xmp", "--embed", "--overwrite", "--output", "all.csv")
    assert (files(), Path("all.csv").read_text().count("A cat.")) == (before, 6)
    assert "Wrote into 6 images" in say("A cat.", "--embed", "--replace-descriptions")
    assert text in files()["text.png"]


def test_replacing_descriptions_keeps_other_languages_alt_text_and_other_tags(say, exiftool):
    theirs = {f"{DESCRIPTION}-de": "Oma", ALT_TEXT: "A woman.", "IFD0:ImageDescription": "Oma"}
    exiftool(draw("a.jpg"), f"-{DESCRIPTION}=Oma", *(f"-{tag}={text}" for tag, text in theirs.items()))
    say("A cat.", "--embed", "--replace-descriptions")
    assert (theirs | {DESCRIPTION: "A cat."}).items() <= exiftool("photos/a.jpg").items()


def test_what_a_camera_wrote_is_no_description(say):
    exif = Image.Exif()
    for number, text in enumerate(["OLYMPUS DIGITAL CAMERA   ", " " * 31, "default", "DCIM\\100MEDIA\\DJI_0001.JPG"]):
        exif[270] = text
        draw(f"{number}.jpg", exif=exif)
    assert "Wrote 4 XMP sidecars" in say("A cat.", "--xmp")


def test_overwrite_replaces_our_caption_until_a_person_edits_it(say, exiftool):
    ours, edited = draw("a.jpg"), draw("b.jpg")
    say("A cat.", "--embed")
    exiftool(edited, "-XMP:Description=Our cat.")
    theirs = edited.read_bytes()
    assert "Kept 1 description that modcap wrote" in say("A dog.", "--embed")
    assert b"A dog." not in ours.read_bytes()
    Path("photos").rename("moved")  # The file itself says whose its description is.
    shutil.copytree("moved", "photos")
    say("A dog.", "--embed", "--overwrite")
    assert (ours.read_bytes().count(b"A dog."), b"A cat." in ours.read_bytes()) == (2, False)
    assert edited.read_bytes() == theirs


def test_resuming_takes_no_embedding_for_a_changed_picture(say):
    for suffix in ("jpg", "png", "tif", "webp"):
        draw(f"a.{suffix}")
    table, embed = ["--output", "all.csv", "--resume"], ["--embed", "--resume"]
    say("A cat.", *table)
    say("A cat.", *embed)
    written = files()
    say("A dog.", *table)
    assert "4 images are captioned already" in say("A dog.", *embed)
    assert (say.count, files()) == (8, written)


def test_resuming_renews_a_changed_pictures_caption_and_no_persons_edit(say, exiftool):
    for name in ("changed", "edited", "deleted"):
        draw(f"{name}.png")
    say("A cat.", "--xmp", "--resume")
    draw("changed.png", seed=1)
    exiftool("photos/edited.png.xmp", "-XMP:Description=Our cat.")
    exiftool("photos/deleted.png.xmp", "-XMP:Description=")
    before = files()
    say("A dog.", "--xmp", "--resume")
    say("A fox.", "--xmp", "--resume", "--replace-descriptions")
    assert [name for name, content in files().items() if content != before[name]] == ["changed.png.xmp"]
    assert exiftool("photos/changed.png.xmp")[DESCRIPTION] == "A dog."


def test_a_description_that_is_typed_while_the_model_works_is_kept(say, exiftool):
    draw("a.jpg")
    say.meanwhile = lambda: exiftool("photos/a.xmp", "-XMP:Description=Mine")
    say("A cat.", "--xmp", "--embed")
    assert not any(b"A cat." in content for content in files().values())


def test_keywords_join_the_users_own_and_one_that_they_took_out_stays_out(say, exiftool):
    exiftool(draw("a.jpg"), "-IPTC:Keywords=Rome", "-XMP:Description=Mine")
    draw("b.jpg")
    Path("photos/b.jpg.xmp").write_text(SIDECAR)

    def tag(*keywords):
        output = XmpOutput(XmpSettings(xmp=True, embed=False, replace_descriptions=False, keywords=True), False)
        for file in ("photos/a.jpg", "photos/b.jpg"):
            assert output.needs_caption(file, [])
            output.write(file, {"caption": "A cat.", "keywords": keywords}, [], is_repeat=False)
        output.close()
        return [exiftool(f"photos/{name}.jpg.xmp")[KEYWORDS] for name in "ab"]

    assert tag("cat", "-sea, 海") == [["Rome", "cat", "-sea, 海"], ["Cat", "-sea, 海"]]
    assert exiftool("photos/a.jpg.xmp")[DESCRIPTION] == "Mine"
    exiftool("photos/a.jpg.xmp", "-XMP:Subject-=cat")
    assert tag("cat", "wall") == [["Rome", "-sea, 海", "wall"], ["Cat", "-sea, 海", "wall"]]


def test_a_file_that_must_not_be_written_is_named_and_left(say):
    draw("locked.jpg").chmod(0o444)
    os.link(draw("linked.jpg"), "backup.jpg")
    for name, content in {"cut": SIDECAR[:-300], "foreign": "<notes>Mine</notes>", "twin": SIDECAR}.items():
        draw(f"{name}.bmp")
        Path(f"photos/{name}.xmp").write_text(content)
    draw("twin.gif")
    draw("Photos.photoslibrary/originals/apple.jpg")
    label = b"\0\0\0\x1ejumdc2pa" + bytes.fromhex("00110010800000aa00389b71") + b"\x03c2pa\0"
    box = b"JP\0\x01\0\0\0\x01" + (len(label) + 8).to_bytes(4) + b"jumb" + label
    draw("signed.jpg", extra=b"\xff\xeb" + (len(box) + 2).to_bytes(2) + box)
    before = files()
    draw("fine.jpg")
    said = say("A cat.", "--embed", fails=True)
    messages = ["locked.jpg is read-only", "linked.jpg has hard links", "cut.xmp is damaged", "foreign.xmp was not"]
    messages += ["belong to twin.bmp or twin.gif", "Apple Photos", "signed.jpg has Content Credentials", "into 1 image"]
    assert [text for text in messages if text not in said] == []
    assert {name: content for name, content in files().items() if name != "fine.jpg"} == before


def test_a_link_stays_a_link_and_its_target_keeps_its_attributes(say):
    real = draw("a.jpg").rename("real.jpg")
    Path("photos/a.jpg").symlink_to(real.absolute())
    try:
        os.setxattr(real, "user.xdg.tags", b"holiday")
        os.chown(real, 1234, 1234)
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes, and the right to give a file away")
    say("A cat.", "--embed")
    assert Path("photos/a.jpg").is_symlink()
    assert b"A cat." in real.read_bytes()
    assert (os.getxattr(real, "user.xdg.tags"), real.stat().st_uid) == (b"holiday", 1234)


def test_a_file_that_is_an_input_twice_is_written_once(say):
    Path("photos/b.jpg").symlink_to(draw("a.jpg").absolute())
    assert "Wrote into 1 image" in say("A cat.", "photos/a.jpg", "--embed")


def test_a_motion_photos_video_and_a_second_picture_stay(say):
    motion = draw("motion.jpg")
    motion.write_bytes(motion.read_bytes() + b"\0\0\0\x18ftypmp42 a video")
    stereo = draw("stereo.jpg", format="MPO", save_all=True, append_images=[Image.new("RGB", (8, 8), "white")])
    assert "into 2 images" in say("A cat.", "--embed")
    assert motion.read_bytes().endswith(b"ftypmp42 a video")
    with Image.open(stereo) as image:
        image.seek(1)
        assert image.getpixel((0, 0)) == (255, 255, 255)


def test_a_copy_with_another_picture_does_not_replace_the_file(say, monkeypatch):
    other = draw("a.jpg", seed=1).read_bytes()
    draw("a.jpg")
    before = files()
    monkeypatch.setattr(ExifTool, "write_copy", lambda self, file, changes, copy: copy.write(other))
    assert "more than its metadata would change" in say("A cat.", "--embed", fails=True)
    assert files() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SIDECAR.replace("UTF-8", "ISO-8859-1").replace("crop", "Größe").encode("latin-1"), "Save it as UTF-8"),
        (SIDECAR.replace("UTF-8", "UTF-16").encode("utf-16"), "Save it as UTF-8"),
        (SIDECAR.replace("<dc:subject>", '<by xmlns="urn:mine">Me</by><dc:subject>').encode(), "would also change"),
    ],
    ids=["latin-1", "utf-16", "default namespace"],
)
def test_a_sidecar_that_exiftool_would_alter_stays(say, content, message):
    draw("a.jpg").with_suffix(".xmp").write_bytes(content)
    before = files()
    assert message in say("A cat.", "--xmp", fails=True)
    assert files() == before


def test_a_copy_that_lacks_an_edit_does_not_replace_the_sidecar(say, monkeypatch):
    draw("a.jpg").with_suffix(".xmp").write_text(SIDECAR)
    lacking = SIDECAR.replace('darktable:params="00000000c3f5a83e"', "").encode()
    monkeypatch.setattr(ExifTool, "write_copy", lambda self, file, changes, copy: copy.write(lacking))
    assert "would also change its history" in say("A cat.", "--xmp", fails=True)
    assert files()["a.xmp"] == SIDECAR.encode()


def test_a_sidecar_with_a_byte_order_mark_or_padding_is_merged(say, exiftool):
    text = SIDECAR.partition("\n")[2].replace("crop", "Größe")
    draw("marked.jpg").with_suffix(".xmp").write_text(text, "utf-8-sig")
    draw("padded.jpg").with_suffix(".xmp").write_bytes(text.encode() + b"\0")
    assert "Wrote 2 XMP sidecars" in say("A cat.", "--xmp")
    for sidecar in Path("photos").glob("*.xmp"):
        tags = exiftool(sidecar)
        assert (tags[DESCRIPTION], tags["XMP-xmp:Rating"]) == ("A cat.", 4)
        assert "Größe" in sidecar.read_text("utf-8")


def test_an_image_that_embedding_would_spoil_is_left_for_a_sidecar(say):
    rasters = pytest.importorskip("rasterio.shutil")
    rasters.copy(draw("a.png").rename("a.png"), "photos/cloud.tif", driver="COG")
    draw("misnamed.jpg", format="PNG")
    # Data that only its maker's program can find, between the pixels and the directory.
    tiff = draw("private.tif", compression="tiff_lzw").read_bytes()
    tail = bytes(100_000) + tiff[int.from_bytes(tiff[4:8], "little") :]
    Path("photos/private.tif").write_bytes(tiff[:4] + (len(tiff) + 100_000).to_bytes(4, "little") + tiff[8:] + tail)
    before = files()
    assert say("A cat.", "--embed", fails=True).count("Use --xmp.") == 3
    assert files() == before
    assert "Wrote 3 XMP sidecars" in say("A cat.", "--xmp")


def test_other_settings_are_not_met_with_advice_to_overwrite(say):
    draw("a.jpg")
    say("A cat.", "--xmp", "--resume")
    assert "or leave out --resume." in say("A cat.", "--xmp", "--resume", "--prepend", "Mine", fails=True)
    assert "Kept 1 description" in say("A cat.", "--xmp", "--prepend", "Mine")


def test_a_full_disk_leaves_the_file_as_it_was(say, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    draw("a.jpg")
    before = files()
    monkeypatch.setattr(os, "fsync", refuse)
    assert "a.jpg was not written: No space left" in say("A cat.", "--embed", "--xmp", fails=True)
    assert files() == before


def test_the_review_takes_no_embedding_for_a_changed_picture(say):
    pytest.importorskip("fastapi")
    from fastapi.testclient import TestClient

    from modcap.serve.server import prepared
    from modcap.serve.settings import Settings

    def ids():
        with prepared(Settings(None, Path("photos"), port=0)) as (server, _, address):
            return TestClient(server.config.app, base_url=address).get("api/find").raise_for_status().json()

    for suffix in ("jpg", "png", "tif"):
        draw(f"a.{suffix}")
    before = ids()
    assert "Wrote into 3 images" in say("A cat.", "--embed")
    assert ids() == before
    draw("a.png", seed=1)
    assert ids() != before


def test_a_kill_leaves_every_file_whole_and_no_process(say):
    draw("a.jpg")
    before = files()
    command = [sys.executable, "-c", KILLER, "caption", "say:it", "photos", "--embed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        children = psutil.Process(job.pid).children()
        job.communicate(b"\n")
    assert (job.returncode, len(children)) == (-signal.SIGKILL, 2)
    assert before.items() < files().items()
    deadline = time.monotonic() + 30
    while not all(map(has_ended, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    say("A cat.", "--embed")
    assert list(files()) == ["a.jpg"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_exiftool_serves_all_files_and_is_started_again_if_it_dies(say):
    path, tool, earlier = draw("a.jpg"), ExifTool("this"), set(psutil.Process().children())
    for _ in range(3):
        tool.read(path, ["ImageWidth"])
    started = set(psutil.Process().children()) - earlier
    (process,) = (each for each in started if "-config" in each.cmdline())
    process.kill()
    with pytest.raises(DataError, match="ExifTool stopped at"):
        tool.read(path, ["ImageWidth"])
    assert tool.read(path, ["ImageWidth"])["File:ImageWidth"] == ["48"]
    tool.close()
    assert set(psutil.Process().children()) <= earlier


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--embed"], "--embed needs ExifTool"),
        (["--replace-descriptions"], "is for --xmp and --embed"),
        (["--xmp", "--tile", 16], "tiles have many"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_loaded(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert message in cli("caption", "no-model", tmp_path / "a.jpg", *flags, fails=True).err
