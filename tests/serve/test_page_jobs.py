"""Whole jobs on the review page, in a real browser, with a stand-in for the model."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from modcap import errors

PHONE = 390, 750
LONG = "A harbour at dawn, with boats tied up along the quay and gulls above the nets. " * 6 + "The very end."


def numbered(count):
    return [f"{number}.png" for number in range(count)]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_card(page, number):
    page.locator("#gallery .open").nth(number).click()
    expect(page.locator("#text")).to_be_focused()


def save(page, text):
    page.locator("#text").fill(text)
    page.keyboard.press("Enter")


def png(size, colour="grey"):
    Image.new("RGB", size, colour).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def test_sidecars_are_edited_and_saved_and_one_edited_elsewhere_is_shown(visit, start, colours):
    folder = colours("a.png", "b.png", "c.png")
    (folder / "a.txt").write_text("one\ntwo\n")
    (folder / "b.txt").write_text("old\n")
    page = visit(start(folder, model=None))
    expect(page.locator("#gallery .text")).to_have_text(["one", "two", "old", "No caption yet."])
    expect(page.locator("#gallery .origin")).to_have_text(["From a.txt", "From b.txt", ""])
    expect(button(page, "Try an image")).to_be_hidden()
    open_card(page, 0)
    button(page, "Remove caption 1").click()
    button(page, "Add another").click()
    page.keyboard.type("three")
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text("b.png")
    save(page, "mine")
    expect(page.locator("#name")).to_have_text("c.png")
    page.keyboard.press("Escape")
    (folder / "b.txt").write_text("theirs\n")
    button(page, "Save to files (2)").click()
    expect(page.locator("#files-summary")).to_have_text("This writes the captions of 1 image to 1 file.")
    expect(page.locator("#conflicts")).to_contain_text("b.txt now saystheirs")
    assert (folder / "a.txt").read_text() == "one\ntwo\n"
    button(page, "Write 1 file").click()
    expect(page.locator("#files-status")).to_have_text("Wrote 1 file.")
    assert [(folder / name).read_text() for name in ("a.txt", "b.txt")] == ["two\nthree\n", "theirs\n"]
    button(page, "Use mine").click()
    button(page, "Write 1 file").click()
    expect(page.locator("#files-summary")).to_contain_text("nothing to write")
    assert (folder / "b.txt").read_text() == "mine\n"


def test_a_table_keeps_its_other_columns_and_what_was_edited_elsewhere(visit, start, colours):
    def table(a, b, c, price):
        return f"sku;Image;Caption;price\r\n003;c.png;{c};{price}\r\n001;a.png;{a};1,50\r\n002;b.png;{b};2\r\n".encode()

    folder = colours("a.png", "b.png", "c.png")
    (path := folder / "captions.csv").write_bytes(table("one", "two", "three", 3))
    page = visit(start(folder, model=None, captions=path), "?item=1")
    expect(page.locator("#text")).to_have_value("one")
    assert {file.name for file in folder.iterdir()} == {"a.png", "b.png", "c.png", "captions.csv"}
    for text, following in [("mine", "b.png"), ("mine too", "c.png")]:
        save(page, text)
        expect(page.locator("#name")).to_have_text(following)
    page.keyboard.press("Escape")
    button(page, "Save to files (2)").click()
    expect(page.locator("#files-summary")).to_have_text("This writes the captions of 2 images to 1 file.")
    path.write_bytes(edited := table("one", "theirs", "three", 4))
    button(page, "Write 1 file").click()
    expect(page.locator("#conflicts")).to_contain_text("captions.csv now saystheirs")
    expect(page.locator("#files-status")).to_contain_text("nothing was written")
    assert path.read_bytes() == edited
    button(page, "Keep the file's").click()
    expect(page.locator("#conflicts")).to_be_hidden()
    button(page, "Write 1 file").click()
    expect(page.locator("#files-status")).to_have_text("Wrote 1 file.")
    assert path.read_bytes() == table("mine", "theirs", "three", 4)
    expect(page.locator("#gallery .origin")).to_have_text(["From captions.csv"] * 3)


def test_xmp_descriptions_are_saved_where_they_were_and_one_edited_elsewhere_is_shown(visit, start, colours, exiftool):
    folder = colours("a.jpg", "b.jpg", "c.jpg")
    for name in ("a.jpg", "b.jpg.xmp"):
        exiftool(folder / name, "-XMP-dc:Description=old", "-XMP:Rating=4")
    page = visit(start(folder, model=None))
    expect(page.locator("#gallery .origin")).to_have_text(["From a.jpg (XMP)", "From b.jpg.xmp (XMP)", ""])
    open_card(page, 0)
    expect(button(page, "Add another")).to_be_hidden()
    for text, told in [("inside", "Saved a.jpg."), ("beside", "Saved b.jpg."), ("new", "the last one")]:
        save(page, text)
        expect(page.locator("#editor-status")).to_contain_text(told)
    page.keyboard.press("Escape")
    exiftool(folder / "b.jpg.xmp", "-XMP-dc:Description=theirs")
    button(page, "Save to files (3)").click()
    expect(page.locator("#conflicts")).to_contain_text("b.jpg.xmp now saystheirs")
    expect(page.locator("#new-files select")).to_have_value("xmp")
    button(page, "Write 2 files").click()
    expect(page.locator("#files-status")).to_have_text("Wrote 2 files.")
    tags = [exiftool(folder / name) for name in ("a.jpg", "b.jpg.xmp", "c.jpg.xmp")]
    found = [(each["XMP-dc:Description"], each.get("XMP-xmp:Rating")) for each in tags]
    assert found == [("inside", 4), ("theirs", 4), ("new", None)]
    expect(page.locator("#summary")).to_have_text("3 of 3 images checked · 1 edited elsewhere · no model")


def test_a_double_click_settles_one_conflict_and_not_the_next(visit, start, colours):
    client = start(folder := colours("a.png", "b.png", "c.png"), model=None)
    for item in client.find():
        client.check(item, "mine")
        (folder / item["name"]).with_suffix(".txt").write_text("theirs")
    page = visit(client, "?dialog=files")
    button(page, "Use mine").first.click()
    expect(page.locator("#conflicts li")).to_have_count(2)
    button(page, "Use mine").first.hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator("#files-status").text_content() == "Settled a.png."
    assert client.plan()["conflict_count"] == 2


def test_a_search_is_changed_at_once_with_a_preview_and_one_undo(visit, start, colours, shades, tmp_path):
    rows = {"1.png": "Two boats.", "10.png": "Red boats, far off", "2.png": "a car"}
    (table := tmp_path / "a.json").write_text(json.dumps(rows))
    (client := start(colours(*rows, "1001.png", "101.png"), model=shades, captions=table)).captioned()
    page = visit(client, "?order=name")
    expect(page.locator("#gallery .name")).to_have_text([f"{n}.png" for n in (1, 2, 10, 101, 1001)])
    expect(page.locator("#gallery .origin")).to_have_text(["From a.json"] * 3 + ["From the model"] * 2)
    expect(page.locator("#gallery .other").first).to_have_text("Model: shade 150 0 0")
    for words, count in [('"boats"', 2), ("car", 1), ("boats,", 2)]:
        page.get_by_role("searchbox").fill(words)
        expect(page.locator("#gallery li")).to_have_count(count)
    button(page, "Change many").click()
    page.get_by_label("Find", exact=True).fill("boats")
    page.get_by_label("Replace with").fill("ships")
    expect(page.locator("#examples ins")).to_have_text(["ships", "ships"])
    assert client.shown()["1.png"] == ["Two boats."]
    button(page, "Change 2 images").click()
    expect(page.locator("#gallery .text")).to_have_text(["Two ships.", "Red ships, far off"])
    page.reload()
    button(page, "Undo that").click()
    expect(page.locator("#gallery .text")).to_have_text(["Two boats.", "Red boats, far off"])
    button(page, "Change many").click()
    page.get_by_label("What to do").select_option("accept")
    button(page, "Accept 2 images").click()
    expect(page.locator("#summary")).to_contain_text("2 of 5 images checked")
    for action, label, text in [("prepend", "before", "ohwx,"), ("append", "after", "at sea")]:
        button(page, "Change many").click()
        page.get_by_label("What to do").select_option(action)
        page.get_by_label(f"Text to put {label}").fill(text)
        button(page, "Change 2 images").click()
        expect(page.locator("#bulk")).to_be_hidden()
    expect(page.locator("#gallery .text").first).to_have_text("ohwx, Two boats. at sea")


def test_suggestions_arrive_as_the_reader_works_and_can_be_switched_off(visit, start, colours, shades):
    (client := start(colours(*numbered(15)), model=shades)).captioned()
    for item in client.find()[3:12:3]:
        client.check(item, "a brick wall")
    page = visit(client, "?order=name&item=1")
    save(page, "a brick wall")
    expect(page.locator("#name")).to_have_text("1.png")
    page.keyboard.press("Escape")
    card = page.locator("#gallery li").nth(12)
    expect(card.locator(".text")).to_have_text("a brick wall")
    expect(card.locator(".origin")).to_have_text("Learned from yours")
    page.get_by_label("Suggest captions from the 4 images that you checked").uncheck()
    expect(card.locator(".origin")).to_have_text("From the model")


def test_an_order_that_covers_part_of_the_folder_says_so_and_then_covers_all(visit, start, colours, shades):
    shades.allowed = 3
    client = start(colours(*numbered(12)), model=shades)
    client.until(lambda progress: progress["waiting"] == 9)
    page = visit(client)
    expect(page.locator("#found")).to_have_text("12 images. This order covers only 3 of the 12 images so far.")
    shades.allowed = 100
    expect(page.locator("#found")).to_have_text("12 images")
    expect(page.locator("#gallery .name")).to_have_text(list(client.shown(order="worth")))


def test_review_finds_the_first_unchecked_and_reload_and_back_keep_the_place(visit, start, colours):
    folder = colours(*numbered(64))
    for name in numbered(64):
        (folder / name).with_suffix(".txt").write_text("a colour")
    (client := start(folder, model=None)).change_many("accept", first=61)
    page = visit(client, size=PHONE)
    page.get_by_role("searchbox").fill("colour")
    expect(page).to_have_url(re.compile("query=colour"))
    expect(page.locator("#gallery")).to_have_attribute("aria-busy", "false")
    button(page, "Review").click()
    expect(page.locator("#name")).to_have_text("61.png")
    page.reload()
    expect(page.locator("#position")).to_have_text("62 of 64")
    page.go_back()
    expect(page.locator("#editor")).to_be_hidden()
    expect(page.locator("#gallery .name")).to_have_text(numbered(64)[60:])
    expect(page.get_by_role("searchbox")).to_have_value("colour")
    button(page, "Previous").click()
    page.locator("#gallery li").nth(30).scroll_into_view_if_needed()
    page.reload()
    expect(page.locator("#gallery li").nth(30)).to_be_in_viewport()


def test_what_training_would_refuse_is_told_when_saving_and_left_out(visit, start, colours):
    folder = colours("a.png", "b.png", "c.png")
    (folder / "b.png").write_bytes((folder / "b.png").read_bytes()[:50])
    page = visit(client := start(folder, model=None), "?item=1")
    save(page, "...")
    expect(page.locator("#editor-status")).to_have_text("Not saved. A caption needs a word, and “...” has none.")
    for text, told in [("red", "Saved a.png."), ("green", "cannot be read"), ("blue " * 201, "over 200 words")]:
        save(page, text)
        expect(page.locator("#editor-status")).to_contain_text(told)
    assert client.get("api/training/file").json() == {"image": "a.png", "captions": ["red"]}
    page.keyboard.press("Escape")
    button(page, "Export").click()
    expect(page.locator("#training-advice")).to_contain_text("It leaves out 2")


def test_typing_outlasts_unchecking_a_reload_an_export_and_a_lost_answer(visit, start, colours):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    client = start(colours("a.png", "b.png"), model=None)
    client.check(client.find()[0], "checked")
    page = visit(client, "?item=1")
    page.on("dialog", lambda warning: warning.accept())
    page.locator("#text").fill("hard to retype")
    button(page, "Mark as not checked").click()
    expect(page.locator("#editor-status")).to_contain_text("What you typed is still here")
    page.keyboard.press("Escape")
    button(page, "Export").click()
    expect(page.locator("#export .unsaved")).to_contain_text("You typed 1 caption and did not save it")
    page.keyboard.press("Escape")
    expect(page).to_have_url(client.root)
    page.reload()
    expect(page.locator("#drafts")).to_contain_text("hard to retype")
    page.locator("#drafts").get_by_role("button", name="a.png").click()
    expect(page.locator("#text")).to_have_value("hard to retype")
    page.route("**/api/items/1", lose_the_answer, times=1)
    save(page, "hard to retype!")
    expect(page.locator("#editor-status")).to_contain_text("does not answer")
    save(page, "hard to retype!!")
    expect(page.locator("#editor-status")).to_have_text("Saved a.png.")
    assert client.shown()["a.png"] == ["hard to retype!!"]
    expect(page.locator("#drafts")).to_be_hidden()


def test_formats_and_searches_that_cannot_work_are_not_offered(visit, start, colours, monkeypatch):
    monkeypatch.setattr(errors, "_EXTRAS", errors._EXTRAS | {"parquet": ["absent"], "hf": ["absent"]})
    page = visit(start(colours("a.png"), model=None), "?by=meaning")
    expect(page.locator("#meaning")).to_contain_text('pip install ".[hf]"')
    expect(button(page, "Prepare it")).to_be_hidden()
    button(page, "Export").click()
    expect(page.locator("#format option")).to_have_text(["CSV, for a spreadsheet", "JSON", "JSON Lines"])
    expect(page.locator("#other-formats")).to_contain_text('pip install ".[parquet]"')


def test_several_scenes_are_counted_searched_and_mapped_together(visit, start, tmp_path, write_raster, shades):
    for name, corner in (("a", 500_000), ("b", 600_000)):
        values = np.random.default_rng(corner).integers(1, 255, (3, 32, 64), np.uint8)
        write_raster(tmp_path / f"{name}.tif", values, (corner, 4_000_000), crs="EPSG:32633")
    (tmp_path / "c.tif").write_bytes(b"words")
    (tmp_path / "preview.png").write_bytes(png((32, 32)))
    (client := start(tmp_path, model=shades, tile=32)).captioned()
    page = visit(client, "?order=name")
    names = [f"{name}.tif at {left}, 0" for name in "ab" for left in (0, 32)]
    expect(page.locator("#gallery .name")).to_have_text([*names, "c.tif", "preview.png at 0, 0"])
    page.get_by_label("Show").select_option("failed")
    expect(page.locator("#gallery .name")).to_have_text(["c.tif"])
    page.get_by_label("Scene", exact=True).select_option(label="b.tif")
    page.get_by_label("List only this scene").check()
    page.reload()
    expect(page.locator("#empty")).to_have_text("Nothing in b.tif has failed.")
    expect(page.get_by_label("Order")).to_have_value("name")
    button(page, "Export").click()
    page.get_by_label("Format").select_option("geojson")
    with page.expect_download() as download:
        button(page, "Download these 5").click()
    expect(page.locator("#export-status")).to_contain_text(
        "captions-4-of-6.geojson is in your downloads. It leaves out 1 tile"
    )
    assert len(json.loads(download.value.path().read_text())["features"]) == 4


def test_blank_tiles_leave_the_list_once_the_model_has_found_them(visit, start, tmp_path, write_raster, shades):
    values = np.random.default_rng(0).integers(1, 255, (3, 32, 96), np.uint8)
    values[:, :, 64:] = 0
    write_raster(tmp_path / "a.tif", values, (500_000, 4_000_000), crs="EPSG:32633")
    shades.allowed = 0
    page = visit(start(tmp_path, model=shades, tile=32), "?order=name")
    expect(page.locator("#found")).to_have_text("3 tiles")
    shades.allowed = 100
    expect(page.locator("#found")).to_have_text("2 tiles")


class Overview:
    """Points at the pixels of a scene that is not zoomed."""

    def __init__(self, page, size):
        self.canvas = page.locator("#scene canvas")
        expect(page.locator("#scene figcaption")).to_contain_text("Point at a")
        box = self.canvas.bounding_box()
        self.scale = min(box["width"] / size[0], box["height"] / size[1])
        self.corner = (box["width"] - size[0] * self.scale) / 2, (box["height"] - size[1] * self.scale) / 2

    def position(self, x, y):
        return {"x": self.corner[0] + x * self.scale, "y": self.corner[1] + y * self.scale}

    def colour(self, x, y):
        read = "(canvas, { x, y }) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
        return self.canvas.evaluate(read, self.position(x, y))


def test_overlapping_tiles_share_the_overview_which_follows_another_tab_and_a_restart(visit, serving, tmp_path, shades):
    (tmp_path / "a.png").write_bytes(png((800, 540)))
    with serving(tmp_path, model=None, tile=256) as client:
        page = visit(client, "?show=checked")
        overview = Overview(page, (800, 540))
        assert overview.colour(100, 100) == overview.colour(600, 350)  # One tile lies there, and four here.
        client.check(client.find()[-1], "the corner")
        expect(page.locator("#summary")).to_have_text("1 of 12 tiles checked · no model")
        overview.canvas.hover(position=overview.position(672, 412))
        expect(page.locator("#scene figcaption")).to_have_text("the corner")
        overview.canvas.click(position=overview.position(672, 412))
        expect(page.locator("#name")).to_have_text("a.png at 544, 284")
        page.keyboard.press("Escape")
    with serving(tmp_path, model=shades, tile=256, port=int(client.root.rpartition(":")[2].strip("/"))):
        expect(page.locator("#summary")).to_contain_text("model: stand-in:shades")
        expect(page.locator("#colours li")).to_have_count(2)
        expect(page.locator("#colours")).to_contain_text("shade 128 128 128")


def test_a_corrected_polygon_changes_those_like_it_on_the_overview(visit, start, squares, layer, shades):
    triangles = {f"{x} {y}": [(x, y), (x + 100, y), (x, y + 100)] for x in (0, 100, 200) for y in (0, 100, 200)}
    (client := start(squares.folder, model=shades, polygons=layer(**triangles))).captioned()
    page = visit(client)
    overview = Overview(page, (200, 150))
    page.get_by_label("Colour by caption").check()
    overview.canvas.click(position=overview.position(90, 90))  # It lies beside a triangle, though in its window.
    overview.canvas.click(position=overview.position(60, 10))
    expect(page.locator("#name")).to_have_text("a.tif, feature 3 (name 100 0)")
    save(page, "forest")
    expect(page.locator("#editor-status")).to_contain_text("Saved")
    page.keyboard.press("Escape")
    expect(page.locator("#summary")).to_contain_text("1 of 9 polygons checked")
    expect(page.locator("#colours li").filter(has_text="forest")).to_have_text("forest4")
    expect(page.locator("#scene figcaption")).to_contain_text("Point at a polygon")
    button(page, "Change many").click()
    page.get_by_label("Find", exact=True).fill("forest")
    page.get_by_label("Replace with").fill("wood")
    expect(page.locator("#examples")).to_contain_text("a.tif, feature 3 (name 100 0)")


def test_a_map_from_a_list_improves_as_tiles_are_corrected(visit, start, squares, layer, siglip, tmp_path):
    (classes := tmp_path / "classes.txt").write_text("roofs\nforest\nwater")
    area = layer(west=[(10, 10), (290, 10), (290, 290), (10, 290)])
    (client := start(squares.folder, model=f"choose:{classes}", tile="100m", area=area)).captioned()
    page = visit(client, "?order=name")
    expect(page.locator("#found")).to_have_text("9 tiles")
    open_card(page, 0)
    for caption, following in [("roofs", "50, 0"), ("forest", "100, 0"), ("water", "0, 50")]:
        save(page, caption)
        expect(page.locator("#name")).to_have_text(f"a.tif at {following}")
    page.keyboard.press("Escape")
    page.get_by_label("Colour by caption").check()
    expect(page.locator("#colours li")).to_have_text(["forest4", "roofs3", "water2"])  # As in `squares`.


def test_a_large_scene_zooms_and_pans(visit, start, tmp_path):
    (tmp_path / "a.png").write_bytes(png((512, 512)))
    page = visit(start(tmp_path, model=None, tile=16), "?show=checked")
    overview = Overview(page, (512, 512))
    box, tile = overview.canvas.bounding_box(), 16 * overview.scale * 8
    x, y = box["x"] + box["width"] / 2 + tile / 2, box["y"] + box["height"] / 2 + tile / 2
    for _ in range(3):
        button(page, "Zoom in").click()
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 2 * tile, y - tile, steps=2)
    page.mouse.up()
    page.mouse.click(x + 0.4 * tile, y)
    expect(page.locator("#name")).to_have_text("a.png at 288, 272")
    page.keyboard.press("Escape")
    button(page, "Fit").click()
    overview.canvas.hover(position=overview.position(8, 8))
    page.mouse.wheel(0, -100)
    expect(button(page, "Fit")).to_be_enabled()


def test_each_dropped_file_gets_a_caption_a_blank_one_a_warning_and_a_folder_advice(visit, start, folder):
    page = visit(start())
    expect(page.get_by_text("Drop images here")).to_be_visible()
    (folder / "blank.png").write_bytes(png((64, 64)))
    paths = [folder / "00.png", folder / "01.png", folder / "blank.png", folder]
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    browser = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 200, "data": data})
    expect(page.locator("#trial h2")).to_have_text(["00.png", "01.png", "blank.png"])
    expect(page.locator("#trial article").last).to_contain_text("This image is all one colour")
    expect(page.locator("#trial-advice")).to_contain_text("photos: a folder cannot be dropped here")


def test_a_phone_shows_the_whole_caption_before_accept(visit, start, colours, shades):
    folder = colours("a.png")
    (folder / "a.txt").write_text(LONG)
    page, is_whole = visit(start(folder, model=shades), size=PHONE), "box => box.scrollHeight <= box.clientHeight"
    text = page.locator("#gallery .text")
    expect(text).to_have_text(LONG)
    assert text.evaluate(is_whole)
    assert button(page, "Accept").bounding_box()["y"] > text.bounding_box()["y"] + text.bounding_box()["height"]
    open_card(page, 0)
    assert page.locator("#text").evaluate(is_whole)
    page.keyboard.press("Escape")
    page.locator("#file").set_input_files({"name": "tall.png", "mimeType": "image/png", "buffer": png((300, 900))})
    expect(page.locator("#trial .caption")).to_be_in_viewport(ratio=1)
    assert page.evaluate("() => document.documentElement.scrollWidth") == PHONE[0]


def test_a_phone_shows_why_a_long_caption_was_not_saved(visit, start, colours):
    folder = colours("a.png")
    (folder / "a.txt").write_text(f"one\n{LONG}\n{LONG}")
    page = visit(start(folder, model=None), "?item=1", size=PHONE)
    save(page, "...")
    expect(page.locator("#editor-status")).to_contain_text("Not saved")
    expect(page.locator("#editor-status")).to_be_in_viewport(ratio=1)


def test_a_review_of_the_first_format_shows_its_checks(visit, start, model, tmp_path):
    stored = Path(__file__).parent / "formats" / "v1.db"
    checked = json.loads(stored.with_suffix(".json").read_bytes())["checked"]
    page = visit(start(model.parent / "images", model=None, db=Path(shutil.copy(stored, tmp_path))), "?show=checked")
    expect(page.locator("#gallery .name")).to_have_text(list(checked))
    expect(page.locator("#gallery .text")).to_have_text(list(checked.values()))
