"""The manual and the wheel agree with the code, and the manual's search finds its pages."""

import re
import runpy
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from inspect import ismodule
from pathlib import Path
from pkgutil import resolve_name
from threading import Thread
from urllib.parse import urlsplit
from zipfile import ZipFile

import pytest

from modcap.cli.commands import COMMANDS
from modcap.config.load import shipped_configs

ROOT = Path(__file__).parents[1]


def test_the_command_reference_has_every_flag(cli):
    page = (ROOT / "docs" / "commands.md").read_text()
    for name in COMMANDS:
        assert f"## {name}" in page
        usage = cli(name, "--help").out.partition("\n\n")[0]
        assert [flag for flag in re.findall(r"--[a-z][\w-]+", usage) if f"`{flag}" not in page] == []


def test_the_manual_shows_every_result_file_once():
    script = runpy.run_path(str(ROOT / "benchmarks" / "results_page.py"))
    text = "".join(page.read_text(encoding="utf-8") for page in script["PAGES"])
    assert script["filled"](text) == text, "Run: python benchmarks/results_page.py"
    assert sorted(re.findall(r"<!-- results/(\w+) -->", text)) == sorted(p.name for p in (ROOT / "results").iterdir())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Builds the manual, serves it on loopback, and gives its address."""
    pytest.importorskip("material")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", folder], cwd=ROOT, check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize(
    ("query", "pages", "among_first"),
    [
        ("how to train on a csv", {"/guides/some-captions/"}, 2),
        ("finetune", {"/guides/some-captions/", "/own-data/", "/pretrained/"}, 4),
        ("--overlap", {"/maps/"}, 3),
    ],
)
def test_a_search_puts_the_right_pages_first(browser, site, query, pages, among_first):
    with browser.new_page() as page:
        page.goto(site)
        box = page.get_by_role("textbox", name="Search")
        box.fill(query)
        box.press("End")  # The theme searches when a key is released.
        links = page.locator(".md-search-result__item > a:first-child")
        links.first.wait_for()
        found = [urlsplit(link.get_attribute("href")).path for link in links.all()]
        assert pages <= set(found[:among_first])
        assert box.input_value() == query


def test_a_wide_table_keeps_its_row_names_on_a_phone(browser, site):
    with browser.new_page(viewport={"width": 390, "height": 800}) as page:
        page.goto(f"{site}best/")
        table = page.locator(".md-typeset__scrollwrap", has_text="BLEU-4 original_val").first
        assert table.evaluate("table => { table.scrollLeft = table.scrollWidth; return table.scrollLeft }") > 200
        assert table.locator("td").first.bounding_box()["x"] >= 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_wheel_has_the_configs_and_the_reports_template(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    names = set(ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {f"modcap/configs/{name}.py" for name in [*shipped_configs(), "_base_/pcsftr", "_stages_/value"]} <= names
    assert {f"modcap/report/report.{end}" for end in ("html.jinja", "css", "js")} <= names
    assert {"modcap/report/shared.css", "modcap/serve/page/index.html", "modcap/serve/page/main.js"} <= names


def test_every_name_of_the_api_reference_imports_from_where_it_says():
    page, count = (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), 0
    for section in page.split("\n## ")[1:]:
        modules = [import_module(name) for name in re.findall(r"`(modcap[\w.]*)`", section)]
        for path in re.findall(r"^::: (\S+)", section, re.MULTILINE):
            described, name = resolve_name(path), path.rpartition(".")[2]
            needs_no_import = ismodule(described) or name in (
                "Run",
                "Scores",
                "CacheReport",
                "Caption",
                "Attention",
                "Tile",
            )
            assert needs_no_import or any(getattr(module, name, None) is described for module in modules), path
            count += 1
    assert count > 30


def test_every_import_that_the_manual_shows_works():
    pages = "\n".join(path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    imports = set(re.findall(r"^from (modcap[\w.]*) import (.+)$", pages, re.MULTILINE))
    assert imports
    for module, names in imports:
        assert [name for name in names.split(", ") if not hasattr(import_module(module), name)] == []
