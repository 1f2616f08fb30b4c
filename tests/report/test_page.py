"""The report, in a real browser."""

import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from modcap.inference.results import Attention, Caption
from modcap.report.page import write_report

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=document.title='ran'>"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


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


def test_words_are_marked_show_attention_and_stay_text(visit, trained, scenes, tmp_path):
    record = scenes.test[0]._replace(captions=("A boat.", MARKUP), scene=MARKUP)
    grid = np.array([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], float)
    caption = Caption(
        "boat </script>", 0.5, attention=Attention(grid, np.array([[0], [1.0]]), np.array([[0.5, 0, 1, 0.25]]))
    )
    config, history = (
        json.loads((trained / "run.json").read_text())["config"],
        json.loads((trained / "history.json").read_text()),
    )
    diversity = {"distinct": 1, "novel": 1}
    write_report(
        tmp_path / "report.html",
        MARKUP,
        config,
        history,
        {"test": {"CIDEr": 1}},
        "test",
        [record],
        [caption],
        diversity,
    )
    page = visit(tmp_path / "report.html")
    assert page.inner_text("h1") == page.inner_text("article li:last-child") == MARKUP
    assert page.locator("article .novel").all_inner_texts() == ["</script>"]

    def pixel(x, y):
        return page.evaluate(
            f"[...document.querySelector('canvas').getContext('2d').getImageData({x}, {y}, 1, 1).data]"
        )

    first, second = page.locator("article .word").all()
    first.hover()
    assert pixel(20, 20)[0] > 200 > pixel(235, 235)[0]
    page.hover("h1")
    assert pixel(20, 20) == [0, 0, 0, 0]
    second.focus()
    assert pixel(235, 235)[0] > 200 > pixel(20, 20)[0]
    assert pixel(190, 64) == [0, 229, 255, 255]
