"""The review's file appears in the folder with a person's first change, and no check ever lies in the cache."""

import os
import shutil

import pytest

import modcap
from modcap.errors import DataError
from modcap.serve.review.database import Database


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("first_change", ["a check", "a bulk edit"])
def test_the_folder_is_untouched_until_the_first_change_and_then_holds_all(
    serving, colours, shades, cache, first_change
):
    folder = colours("a.png", "b.png")
    untouched = folder.stat().st_mtime_ns
    with serving(folder, model=shades) as client:
        client.captioned()
        assert all(client.get(f"api/{path}").ok for path in ("files/plan", "export?format=csv", "training"))
        client.preview("accept")
    with serving(folder, model=None) as client:
        assert client.shown() == {"a.png": ["shade 150 0 0"], "b.png": ["shade 0 150 0"]}
        assert (len(list(folder.iterdir())), folder.stat().st_mtime_ns) == (2, untouched)
        about = client.get("api/about").json()
        if first_change == "a check":
            client.check(client.find()[0], "mine")
        else:
            client.change_many("replace", find="shade 150 0 0", text="mine")
        assert (client.get("api/about").json(), list(cache.glob("reviews/[!.]*"))) == (about, [])
    shutil.rmtree(cache)
    with serving(folder.rename(folder.with_name("moved")), model=None) as client:
        assert client.shown() == {"a.png": ["mine"], "b.png": ["shade 0 150 0"]}


def test_the_cache_is_cleaned_of_a_review_only_once_its_server_has_stopped(serving, colours, cache):
    with serving(folder := colours("a.png"), model=None):
        with pytest.raises(DataError, match="open in another server"), serving(folder, model=None):
            pass
        assert modcap.cache(clean=True).needed["reviews"]
    assert modcap.cache(clean=True).unneeded["reviews"]
    assert not list(cache.glob("reviews/*"))


def test_a_review_that_appears_in_the_folder_meanwhile_is_not_replaced(start, colours):
    client = start(folder := colours("a.png"), model=None)
    Database(path := folder / "modcap-review.db").close()
    theirs = path.read_bytes()
    assert "has appeared" in client.check(client.find()[0], "mine").json()["detail"]
    assert (path.read_bytes(), client.shown(show="checked")) == (theirs, {})


def test_a_folder_that_could_not_keep_checks_is_refused_before_any_is_made(start, colours, monkeypatch):
    folder, access = colours("a.png"), os.access
    monkeypatch.setattr(os, "access", lambda path, mode, **flags: path != folder and access(path, mode, **flags))
    with pytest.raises(DataError, match="--db"):
        start(folder, model=None)
