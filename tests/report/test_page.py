"""The report, in a real browser."""

import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from modcap.data.records import Record
from modcap.inference.types import Attention, Caption
from modcap.report.page import write_report

MARKUP = "<img src=x onerror=document.title='ran'>"
CONFIG = {"dataset": {"type": "Custom"}, "randomness": {"seed": 0}, "loss": {"type": "A2C"}, "rendering": {}}
METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")
SCORES = {
    label: dict.fromkeys(METRICS, 0.888) | {"CIDEr": 3.987}
    for label in ("val", "original_val", "test", "PCSFTr (published)")
}
RL_TERMS = ("loss", "loss_value", "explained_variance", "loss_policy", "reward", "advantage", "entropy", "length")
# Epochs 2 and 4 tie for the best CIDEr, and the best BLEU is elsewhere.
HISTORY = {
    "train": [{"epoch": step / 2} | dict.fromkeys(RL_TERMS, 1 / step) for step in range(1, 11)],
    "val": [{"epoch": n, "CIDEr": cider, "Bleu_4": n / 10} for n, cider in enumerate([1, 3, 2, 3, 2.5], 1)],
}


@pytest.fixture
def visit(browser):
    """Opens a file, and afterwards checks that it asked for no other and raised no error."""
    page, trouble = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url.endswith("report.html") or trouble.append(request.url))

    def go(path):
        page.goto(path.as_uri())
        return page

    yield go
    page.close()
    assert not trouble


def write(folder, captions, references, scenes=None, history=None, name="run"):
    """A report on images named 0.png, 1.png and so on, each with one reference."""
    records = []
    for n, reference in enumerate(references):
        Image.new("RGB", (8, 8), (60, 110, 70)).save(folder / f"{n}.png")
        records.append(Record(n, folder / f"{n}.png", (reference,), "test", scenes[n] if scenes else None))
    path = folder / "report.html"
    write_report(path, name, CONFIG, history or {}, SCORES, [], "test", records, captions, {"distinct": 1, "novel": 1})
    return path


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Every section, with long names. Images 0 to 3 get ever more of their words right."""
    references = ["a red boat sails", "two planes are parked", "some green trees grow", "many cars drive past"]
    captions = [Caption(" ".join(text.split()[: n + 1]), 0.5) for n, text in enumerate(references)]
    scenes = ["port", "denseresidential_and_mobilehomepark", "port", "port"]
    return write(tmp_path_factory.mktemp("full"), captions, references, scenes, HISTORY, "a_long_name_" * 4)


def shown_images(page):
    names = page.locator("article:visible img").evaluate_all("images => images.map(image => image.alt)")
    return [int(name.removesuffix(".png")) for name in names]


def pixel(page, x, y):
    return page.evaluate(f"[...document.querySelector('canvas').getContext('2d').getImageData({x}, {y}, 1, 1).data]")


def test_a_runs_report_has_its_scores_and_sorts_its_gallery(visit, trained, scenes):
    page = visit(trained / "report.html")
    cider = json.loads((trained / "metrics.json").read_text())["test"]["CIDEr"]
    assert f"{100 * cider:.1f}" in page.inner_text("#scores")
    assert page.locator("#scores small").count() == 6
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    def shown():
        return page.locator("article:visible").evaluate_all("cards => cards.map(card => +card.dataset.cider)")

    worst_first = shown()
    assert worst_first == sorted(worst_first)
    assert np.mean(worst_first) == pytest.approx(cider)
    page.select_option("#order", label="Best first")
    assert shown() == worst_first[::-1]
    page.select_option("#scene", scenes.test[0].scene)
    assert len(shown()) == sum(record.scene == scenes.test[0].scene for record in scenes.test)


def test_a_pooled_report_has_every_image_and_leads_to_each_fold(visit, folded):
    def cider(folder):
        return json.loads((folder / "metrics.json").read_text())["test"]["CIDEr"]

    page = visit(folded / "report.html")
    assert "61 test images in 2 folds" in page.inner_text("h1 + .note")
    assert f"{100 * cider(folded):.1f}" in page.inner_text("#scores")
    shown = page.locator("article").evaluate_all("cards => cards.map(card => +card.dataset.cider)")
    assert (len(shown), np.mean(shown)) == (61, pytest.approx(cider(folded)))
    assert page.locator("figcaption").all_inner_texts() == ["Fold 1: Validation CIDEr", "Fold 2: Validation CIDEr"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    def looks(cards):
        """Each image's words, and how much the first looked at each cell."""
        script = """cards => cards.map(card => [card.querySelector('img').alt, card.querySelector('.caption').innerText,
            JSON.parse(card.querySelector('[data-look]').dataset.look).grid.flat()])"""
        return sorted(cards.evaluate_all(script))

    for number in (1, 2):
        fold = folded / "folds" / str(number)
        sizes = [str(len(ids)) for ids in json.loads((fold / "split.json").read_text()).values()]
        epoch = json.loads((fold / "kept_epochs.json").read_text())["pcsftr"]["epoch"]
        cells = page.locator("#folds tbody tr").nth(number - 1).locator("td").all_inner_texts()
        assert (cells[:4], cells[-1]) == ([*sizes, str(epoch)], f"{100 * cider(fold):.1f}")
        pooled = looks(page.locator("article", has_text=f"· fold {number} ·"))
        page.locator("#folds a").nth(number - 1).click()
        page.wait_for_url((fold / "report.html").as_uri())
        for (*ours, grid), (*own, own_grid) in zip(pooled, looks(page.locator("article")), strict=True):
            assert (ours, grid) == (own, pytest.approx(own_grid, abs=1))
        page.go_back()


def test_every_score_is_in_view_on_a_phone(visit, full):
    page = visit(full)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("#scores td", has_text="398.7").count() == len(SCORES)
    edges = page.locator("th, td").evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
    assert max(edges) <= 390 - 16  # The page's margin.
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_controls_and_gallery_agree_after_back(visit, full):
    page = visit(full)
    page.select_option("#order", label="Best first")
    page.select_option("#scene", "port")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#count")).to_have_text("Showing 3 of 3 in this scene")
    assert (page.input_value("#order"), page.input_value("#scene")) == ("-1", "port")
    assert shown_images(page) == [3, 2, 0]


def test_each_term_of_rl_has_a_curve(visit, full):
    page = visit(full)
    training = [f"Training {term.replace('_', ' ')}" for term in RL_TERMS]
    assert page.locator("figcaption").all_inner_texts() == ["Validation CIDEr", "Validation BLEU-4", *training]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


@pytest.mark.parametrize(("title", "entry", "point"), [("Validation CIDEr", 0, 3), ("Training reward", 1, 7)])
def test_curves_mark_the_last_best_epoch_in_the_legends_colours(visit, full, title, entry, point):
    page = visit(full)
    svg = ElementTree.fromstring(base64.b64decode(page.get_by_alt_text(title).get_attribute("src").split(",")[1]))
    values, kept = (svg.find(f".//*[@id='{name}']/{{*}}path") for name in ("values", "kept"))
    across = re.compile(r"[ML] (\S+)")
    assert set(across.findall(kept.get("d"))) == {across.findall(values.get("d"))[point]}
    legend = page.locator("#curves .legend li")
    assert legend.all_inner_texts() == ["Validation", "Training", "Epoch 4, which was kept and scored"]
    for line, number in ((values, entry), (kept, 2)):
        assert legend.nth(number).locator(".key").get_attribute("style").replace("color", "stroke") in line.get("style")


def test_a_large_split_shows_its_very_worst_and_best_and_counts_them(visit, tmp_path):
    images = range(450)
    references = [f"w{n} x{n} y{n} z{n}" for n in images]
    worst, best = set(images[1:400:4]), set(images[2:400:4])
    lengths = [1 if n in worst else 4 if n in best else 2 for n in images]
    captions = [Caption(" ".join(text.split()[:length]), 0.5) for text, length in zip(references, lengths, strict=True)]
    page = visit(write(tmp_path, captions, references, ["even", "odd"] * 225))
    shown = shown_images(page)
    assert len(set(shown)) == 300
    assert set(shown[:100]) == worst
    assert page.inner_text("#count") == "Showing 300 of 450 in this split"
    page.select_option("#order", label="Best first")
    assert set(shown_images(page)[:100]) == best
    assert "rank 450" in page.locator("article").first.inner_text()
    page.select_option("#scene", "odd")
    odd = [n for n in reversed(shown) if n % 2]
    assert shown_images(page) == odd
    assert page.inner_text("#count") == f"Showing {len(odd)} of 225 in this scene"


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_page_follows_the_systems_theme(visit, full, theme):
    page = visit(full)
    page.emulate_media(color_scheme=theme)

    def lightness(selector, name):
        colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")
        return np.mean([int(part) for part in re.findall(r"\d+", colour)])

    background = lightness("body", "backgroundColor")
    assert (background < 128) == (theme == "dark")
    for selector in ("h1", ".note", "nav a", ".novel"):
        assert abs(lightness(selector, "color") - background) > 128


def test_links_lead_to_the_sections(visit, full):
    page = visit(full)
    page.set_viewport_size({"width": 390, "height": 400})
    links, headings = page.locator("nav a").all(), page.locator("h2").all()
    assert len(links) == 5
    for link, heading in zip(links, headings, strict=True):
        link.click()
        assert page.locator("nav").bounding_box()["height"] <= heading.bounding_box()["y"] < 400


def test_a_pretrained_models_caption_keeps_its_case_and_punctuation(visit, tmp_path):
    words = ("The", "DOG's", "ball,", "in", "Paris", ".")
    grid = np.eye(6).reshape(6, 2, 3)
    attention = Attention(grid, np.zeros((6, 0)), np.zeros((0, 4)))
    caption = Caption("The DOG's ball, in Paris .", 0.5, attention=attention, words=words)
    page = visit(write(tmp_path, [caption], ["the dog's ball in Rome"]))
    assert page.inner_text(".caption") == caption.text
    assert page.locator("article .novel").all_inner_texts() == ["Paris"]
    page.hover("article .word >> text=ball,")
    assert pixel(page, 235, 20)[0] > 200 > pixel(page, 20, 20)[0]
    # It was not trained, and has neither scenes nor regions.
    assert page.locator("nav a").all_inner_texts() == ["Scores", "Captions", "Config"]
    assert (page.locator(".key.heat").count(), page.locator(".key.box").count()) == (1, 0)


@pytest.mark.parametrize(
    ("text", "words", "reference", "novel", "direction"),
    [
        ("港に 2 隻の船", ("港", "に", "2", "隻", "の", "船"), "港に 2 台の船", "隻", "ltr"),
        ("قارب في الميناء", (), "قارب في البحر", "الميناء", "rtl"),
        ("बंदरगाह में नाव", (), "नदी में नाव", "बंदरगाह", "ltr"),
        ("Лодки в гавани.", (), "лодки в заливе", "гавани.", "ltr"),
    ],
    ids=["Japanese", "Arabic", "Hindi", "Russian"],
)
def test_other_scripts_read_as_written(visit, tmp_path, text, words, reference, novel, direction):
    page = visit(write(tmp_path, [Caption(text, 0.5, words=words)], [reference]))
    assert (page.inner_text(".caption"), page.inner_text("article li")) == (text, reference)
    assert page.locator("article .novel").all_inner_texts() == [novel]
    expect(page.locator(".caption")).to_have_css("direction", direction)


def test_an_empty_caption_is_called_so(visit, tmp_path):
    assert visit(write(tmp_path, [Caption("", 0.5)], ["a boat"])).inner_text(".caption") == "An empty caption"


def test_regions_without_a_grid_are_boxes_that_fade_with_their_weight(visit, tmp_path):
    attention = Attention(None, np.array([[0.8, 0.2]]), np.array([[0.5, 0, 1, 0.25], [0, 0.5, 0.5, 0.75]]))
    page = visit(write(tmp_path, [Caption("boat", 0.5, attention=attention)], ["a boat"]))
    page.hover("article .word")
    assert [pixel(page, *place)[3] for place in ((190, 64), (64, 128), (20, 20))] == [255, 64, 0]
    assert (page.locator(".key.heat").count(), page.locator(".key.box").count()) == (0, 1)


def test_boxes_in_one_place_have_their_labels_and_scores_on_lines_of_their_own(visit, tmp_path):
    boxes, scores = np.array([[0.5, 0, 1, 0.5]] * 2), np.array([0.987, 0.5])
    attention = Attention(None, np.array([[0.2, 0.8]]), boxes, (MARKUP, "17"), scores)
    page = visit(write(tmp_path, [Caption("boat", 0.5, attention=attention)], ["a boat"]))
    page.evaluate("() => { window.tags = []; CanvasRenderingContext2D.prototype.fillText = (...a) => tags.push(a) }")
    page.hover("article .word")
    (first, _, first_y), (second, _, second_y) = page.evaluate("tags")
    assert (first, second) == ("class 17 0.50", f"{MARKUP} 0.99")
    assert second_y - first_y >= 12
    assert "label and score" in page.inner_text("#captions .legend")


def test_words_are_marked_show_attention_and_stay_text(visit, tmp_path):
    grid = np.array([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], float)
    attention = Attention(grid, np.array([[0], [1.0]]), np.array([[0.5, 0, 1, 0.25]]))
    caption = Caption("img </script>", 0.5, attention=attention)
    page = visit(write(tmp_path, [caption], [MARKUP], [MARKUP], name=MARKUP))
    assert page.inner_text("h1") == page.inner_text("article li") == page.inner_text("#scenes tbody th") == MARKUP
    assert page.locator("article .novel").all_inner_texts() == ["</script>"]

    first, second = page.locator("article .word").all()
    first.hover()
    assert pixel(page, 20, 20)[0] > 200 > pixel(page, 235, 235)[0]
    page.hover("h1")
    assert pixel(page, 20, 20) == [0, 0, 0, 0]
    second.focus()
    assert pixel(page, 235, 235)[0] > 200 > pixel(page, 20, 20)[0]
    assert pixel(page, 190, 64) == [0, 229, 255, 255]
