"""The review page, in a real browser."""

import json
import os
import shutil
import threading

import pytest
from PIL import Image
from playwright.sync_api import expect

from modcap import Captioner
from modcap.data.images.picture import Picture
from modcap.models.siglip import image_text
from modcap.serve.review.store import Store

MARKUP = "<img src=x onerror=document.title='ran'>"


@pytest.fixture
def client(start, folder):
    (client := start(folder)).captioned()
    return client


def by_name(page):
    page.get_by_label("Order").select_option("name")
    expect(page.locator("#gallery .name").first).to_have_text("00.png")
    expect(page.locator("#gallery .name").nth(1)).to_have_text("01.png")
    return page


def stored(client):
    return [" / ".join(item["own"]) if item["is_checked"] else None for item in client.find()[:3]]


def enter(page):
    """Press Enter as a reader does, who first looks at the picture."""
    expect(page.locator("#save")).to_have_attribute("aria-disabled", "false")
    page.keyboard.press("Enter")


def editor(page, number=0):
    by_name(page).locator("#gallery .open").nth(number).click()
    expect(page.locator("#name")).to_have_text(f"{number:02}.png")
    expect(page.get_by_role("textbox", name="Caption")).to_be_focused()
    return page


def test_accept_edit_and_undo_with_the_keyboard_alone(visit, client):
    page, said = by_name(visit(client)), [item["caption"] for item in client.find()]

    def press(key, then):
        enter(page) if key == "Enter" and page.locator("#editor").is_visible() else page.keyboard.press(key)
        expect(page.locator("#name")).to_have_text(then)
        expect(page.get_by_role("textbox", name="Caption")).to_be_focused()

    page.get_by_role("button", name="Review").focus()
    press("Enter", "00.png")
    press("Enter", "01.png")
    page.keyboard.press("Control+a")
    page.keyboard.type("my own words")
    press("PageDown", "02.png")
    press("PageUp", "01.png")
    expect(page.locator("#state")).to_have_text("Not saved")
    press("Enter", "02.png")
    assert stored(client) == [said[0], "my own words", None]
    press("PageUp", "01.png")
    page.keyboard.type(" again")
    press("Enter", "02.png")
    assert stored(client)[1] == "my own words again"

    press("PageUp", "01.png")
    page.keyboard.press("Control+z")
    expect(page.locator("#text")).to_have_value("my own words")
    page.keyboard.press("Control+z")
    expect(page.locator("#state")).to_have_text("Not checked")
    assert stored(client) == [said[0], None, None]
    page.get_by_text("History").press("Enter")
    expect(page.locator("#history li")).to_contain_text(["Marked as not checked", "my own words", "again", "my own"])
    page.keyboard.press("Escape")
    expect(page.locator("#gallery .open").nth(1)).to_be_focused()
    expect(page.locator("#summary")).to_contain_text("1 of 12 images checked")


def test_a_second_tab_is_told_before_it_overwrites_and_keeps_its_text(visit, client):
    first, second = by_name(visit(client)), by_name(visit(client))
    for page, text in ((first, "from the first"), (second, "from the second")):
        page.locator("#gallery .open").first.click()
        page.get_by_role("textbox", name="Caption").fill(text)
    first.keyboard.press("Enter")
    expect(first.locator("#editor-status")).to_have_text("Saved 00.png.")
    second.keyboard.press("Enter")
    expect(second.locator("#editor-status")).to_contain_text("another tab has saved “from the first”")
    assert stored(client)[0] == "from the first"
    enter(second)
    expect(second.locator("#name")).to_have_text("01.png")
    first.locator("#undo").click()
    expect(first.locator("#editor-status")).to_contain_text("another tab")
    assert stored(client)[0] == "from the second"


def test_a_draft_that_was_left_does_not_replace_what_another_tab_saved_since(visit, client):
    page = editor(visit(client))
    page.locator("#text").fill("from the first")
    page.keyboard.press("PageDown")
    expect(page.locator("#name")).to_have_text("01.png")
    other = editor(visit(client))
    other.locator("#text").fill("from the second")
    enter(other)
    expect(other.locator("#name")).to_have_text("01.png")
    page.keyboard.press("PageUp")
    expect(page.locator("#text")).to_have_value("from the first")
    page.keyboard.type("!")
    enter(page)
    expect(page.locator("#editor-status")).to_contain_text("another tab has saved “from the second”")
    assert stored(client)[0] == "from the second"
    enter(page)
    expect(page.locator("#name")).to_have_text("01.png")
    assert stored(client)[0] == "from the first!"


@pytest.mark.parametrize("slip", ["second Enter", "held Enter", "held Enter on the button", "double click"])
def test_one_press_too_many_does_not_check_the_next_image(visit, client, slip):
    page = editor(visit(client))
    page.clock.install(time=0)
    expect(page.locator("#save")).to_have_attribute("aria-disabled", "false")
    page.clock.pause_at(3600)
    if slip == "double click":
        page.locator("#save").click()
    else:
        page.locator("#save" if "button" in slip else "#text").focus()
        page.keyboard.down("Enter")
    expect(page.locator("#editor-status")).to_have_text("Saved 00.png.")
    page.locator(".stage img").evaluate("picture => picture.decode()")
    page.clock.run_for(300 if slip == "second Enter" else 2000)
    if slip == "double click":
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
    else:
        if slip == "second Enter":
            page.keyboard.up("Enter")
        page.keyboard.down("Enter")
    assert page.locator("#text").is_editable()  # It is not while a caption is being saved.
    assert (page.locator("#name").text_content(), stored(client)[1]) == ("01.png", None)


def test_a_picture_that_has_not_arrived_cannot_be_accepted(visit, client):
    page = by_name(visit(client))
    page.route("**/picture?size=large*", lambda route: route.abort())
    page.clock.install()
    editor(page).clock.run_for(2000)
    expect(page.locator("#notes")).to_contain_text("cannot be shown")
    page.keyboard.press("Enter")
    assert page.locator("#text").is_editable()
    assert stored(client)[0] is None


def test_ctrl_z_changes_only_the_image_in_view_and_an_undo_can_be_redone(visit, client):
    page, said = editor(visit(client)), client.find()[1]["caption"]
    page.locator("#text").fill("hard to retype")
    enter(page)
    expect(page.locator("#editor-status")).to_have_text("Saved 00.png.")
    page.keyboard.press("Control+z")
    expect(page.locator("#editor-status")).to_contain_text("Nothing to undo for this image")
    page.keyboard.type(" oops")
    for _ in range(8):
        page.keyboard.press("Control+z")
    expect(page.locator("#text")).to_have_value(said)
    assert (page.locator("#name").text_content(), stored(client)) == ("01.png", ["hard to retype", None, None])

    page.locator("#undo").click()
    expect(page.locator("#editor-status")).to_have_text("Undone: 00.png.")
    assert stored(client)[0] is None
    page.keyboard.press("Control+Shift+z")
    expect(page.locator("#editor-status")).to_have_text("Redone: 00.png.")
    assert stored(client)[0] == "hard to retype"

    page.keyboard.press("Escape")
    page.locator("#gallery li").nth(2).get_by_role("button", name="Accept").click()
    expect(page.locator("#toast")).to_contain_text("Accepted 02.png")
    page.keyboard.press("Control+z")
    expect(page.locator("#toast")).to_contain_text("Undone: 02.png")
    page.keyboard.press("Control+z")
    page.locator("#toast").get_by_role("button", name="Redo").click()
    expect(page.locator("#toast")).to_contain_text("Redone: 02.png")
    assert stored(client) == ["hard to retype", None, client.find()[2]["caption"]]


def test_a_changed_file_is_shown_as_not_checked_and_offers_its_earlier_caption(visit, client, folder):
    client.check(client.find()[0], "my own words")
    page = by_name(visit(client))
    Image.new("RGB", (64, 64), "red").save(folder / "00.png")
    page.get_by_role("button", name="Export").click()
    expect(page.locator("#training-advice")).to_contain_text("You have checked 0")
    page.keyboard.press("Escape")
    expect(page.locator("#gallery li").first).to_contain_text("File changed")
    editor(page).locator("#earlier").get_by_role("button", name="my own words").click()
    enter(page)
    expect(page.locator("#name")).to_have_text("01.png")
    assert stored(client)[0] == "my own words"


def test_a_save_that_fails_says_so_and_can_be_repeated(visit, client):
    page = by_name(visit(client))
    page.locator("#gallery .open").first.click()
    page.get_by_role("textbox", name="Caption").fill("hard to retype")
    page.context.set_offline(True)
    page.keyboard.press("Enter")
    expect(page.locator("#editor-status")).to_contain_text("Not saved. The server does not answer")
    page.context.set_offline(False)
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text("01.png")
    assert stored(client)[0] == "hard to retype"


def test_the_gallery_fills_as_it_is_captioned_a_page_at_a_time(visit, start, folder, monkeypatch):
    for number in range(12, 61):
        os.link(folder / "00.png", folder / f"{number}.png")
    results, go = Captioner.results, threading.Event()
    monkeypatch.setattr(
        Captioner, "results", lambda *given: (not given[2].embedding or go.wait(60)) and results(*given)
    )
    page = visit(client := start(folder), "?order=name")
    client.put("api/learning", json={"is_on": False})
    expect(page.get_by_text("Waiting for its caption")).to_have_count(60)
    expect(page.locator("#captioning")).to_contain_text("Captioned 0 of 61")
    client.check(client.find()[0], "a field")
    page.get_by_role("button", name="Export").click()
    expect(page.locator("#coverage")).to_have_text("Only 1 of 61 captions")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download these 1").click()
    assert download.value.suggested_filename == "captions-1-of-61.csv"
    go.set()
    client.captioned()
    expect(page.locator("#coverage")).to_have_text("All captions")
    page.keyboard.press("Escape")
    client.check(client.find()[0], None)
    expect(page.locator("#gallery .text")).to_have_text([item["caption"] for item in client.find()[:60]])
    expect(page.locator("#captioning")).to_be_hidden()
    page.locator("#next-page").click()
    expect(page.locator("#gallery .name")).to_have_text(["60.png"])
    page.locator("#gallery").get_by_role("button", name="Accept").click()
    expect(page.locator("#gallery")).to_contain_text("✓ Checked")
    page.locator("#toast button").click()
    expect(page.locator("#gallery")).not_to_contain_text("✓ Checked")


def test_names_and_captions_stay_text_and_fit_a_phone(visit, start, folder, tmp_path):
    shutil.copy(folder / "00.png", folder / f"{MARKUP}{'long' * 30}.png")
    (client := start(folder.rename(tmp_path / MARKUP))).captioned()
    for item in client.find()[2:]:
        client.check(item, MARKUP + "w" * 200)
    page = visit(client)
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("searchbox").fill("longlong")
    expect(page.locator("#gallery li")).to_have_count(1)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    page.locator("#gallery .open").click()
    expect(page.locator("#name")).to_contain_text(MARKUP)
    assert page.locator("#editor form").evaluate("form => form.scrollWidth") == 360
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Export").click()
    expect(page.locator("#commands")).to_contain_text("modcap train best/custom --data checked-11-")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download checked-11-").click()
    expect(page.locator("#commands")).to_contain_text(download.value.suggested_filename)
    assert len([json.loads(line) for line in download.value.path().read_text().splitlines()]) == 11
    assert (page.title(), page.locator("img[src=x]").count()) == (f"{MARKUP} · modcap", 0)


def test_a_dropped_image_shows_its_caption_alternatives_and_attention(visit, start, folder, captioner):
    page, (expected,) = visit(start()), captioner.caption(folder / "03.png", n_best=3)
    expect(page.get_by_text("Drop images here")).to_be_visible()
    page.locator("#file").set_input_files({"name": "notes.txt", "mimeType": "text/plain", "buffer": b"words"})
    expect(page.locator("#trial-results")).to_have_text("notes.txt: not an image. Try another image.")
    files = page.evaluate_handle(
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.png')); return d }",
        list((folder / "03.png").read_bytes()),
    )
    page.dispatch_event("body", "drop", {"dataTransfer": files})
    expect(page.locator("#trial .caption")).to_have_text(expected.text)
    expect(page.locator("#trial li")).to_have_text([other.text for other in expected.alternatives])
    painted = "canvas => canvas.getContext('2d').getImageData(128, 128, 1, 1).data[3] > 0"
    assert not page.locator("#trial canvas").evaluate(painted)
    page.locator("#trial .word").first.focus()
    assert page.locator("#trial canvas").evaluate(painted)


def test_search_by_meaning_asks_first_and_then_ranks_the_whole_folder(visit, client, folder, published, monkeypatch):
    monkeypatch.setattr("modcap.models.siglip.SIGLIP", str(folder))  # It holds no model.
    page = visit(client)
    page.get_by_label("Search by").select_option("meaning")
    page.get_by_role("searchbox").fill("a dog")
    page.get_by_role("button", name="Prepare it").click()
    expect(page.locator("#meaning")).to_contain_text("has stopped")
    monkeypatch.setattr("modcap.models.siglip.SIGLIP", str(published("siglip")))
    add, go = Store.add_embeddings, threading.Event()
    monkeypatch.setattr(
        Store, "add_embeddings", lambda *given: (given[0].embedded(given[1]) and go.wait(60), add(*given))
    )
    page.get_by_role("button", name="Prepare it").click()
    expect(page.locator("#found")).to_contain_text("This order covers only 8 of the 12 images so far")
    go.set()
    expect(page.locator("#meaning")).to_be_hidden()
    paths, siglip = sorted(folder.glob("*.png")), image_text()
    cosines = siglip.embed_images(map(Picture, paths)) @ siglip.embed_texts(["a dog"])[0]
    expect(page.locator("#gallery .name")).to_have_text([paths[n].name for n in cosines.argsort(descending=True)])


def test_an_empty_folder_says_what_to_do_and_the_api_page_needs_no_network(visit, start, tmp_path):
    client = start(tmp_path)
    expect(visit(client).locator("#empty")).to_contain_text("Put some in it")
    expect(visit(client, "docs").get_by_text("Caption images")).to_be_visible()
