import threading

import pytest

from modcap.models.regression import CiderRegression

NAMES = [f"{number:02}.png" for number in range(15)]  # Red, green and blue in turn.


def exported(client):
    return [row["caption"] for row in client.get("api/export?format=json").json()]


@pytest.fixture
def client(start, colours, shades):
    folder = colours(*NAMES)
    (folder / "12.txt").write_text("from a file\n")
    (client := start(folder, model=shades)).captioned()
    return client


def teach(client, captions):
    items = client.find()
    for number, text in captions.items():
        assert client.check(items[number], text).ok
    return client.learned()["learning"]


def test_it_suggests_once_captions_repeat_and_only_for_images_like_the_checked(client):
    said = exported(client)
    assert not teach(client, {0: "A brick wall.", 1: "a lawn"})["is_offered"]
    assert exported(client)[2:] == said[2:]
    assert teach(client, {3: "A brick wall.", 4: "a lawn", 6: "a poppy"})["examples"] == 5
    expected = {0: "A brick wall.", 3: "A brick wall.", 6: "a poppy", 9: "A brick wall."}
    expected |= dict.fromkeys([1, 4, 7, 10, 13], "a lawn")
    assert exported(client) == [expected.get(number, text) for number, text in enumerate(said)]
    assert list(client.shown(show="learned")) == ["07.png", "09.png", "10.png", "13.png"]
    assert client.find()[12]["suggestion"] == "A brick wall."
    assert len(client.find(show="checked")) == len(client.find(show="unsaved")) == 5

    teach(client, {1: "grass", 4: "grass"})
    assert client.find()[7]["captions"] == ["grass"]


def test_it_stays_off_after_a_restart_and_else_needs_none(serving, colours, shades):
    with serving(folder := colours(*NAMES), model=shades) as client:
        client.captioned()
        teach(client, dict.fromkeys([0, 3, 6, 9], "red"))
    with serving(folder, model=shades) as client:
        assert exported(client)[12] == "red"
        client.put("api/learning", json={"is_on": False})
        assert exported(client)[12].startswith("shade")
    with serving(folder, model=shades) as client:
        assert exported(client)[12].startswith("shade")


def test_a_refit_holds_up_no_save_and_no_page(client, monkeypatch):
    fit, reached, go = CiderRegression.fit, threading.Event(), threading.Event()
    monkeypatch.setattr(CiderRegression, "fit", lambda *given: (reached.set(), go.wait(60), fit(*given))[-1])
    for item in client.find()[0:12:3]:
        client.check(item, "red")
    assert reached.wait(60)
    assert client.check(client.find()[1], "green").ok
    assert client.get("api/progress").json()["learning"]["examples"] == 0
    go.set()
    assert client.learned()["learning"]["examples"] == 5


@pytest.mark.parametrize("has_a_model", [False, True])
def test_without_a_models_embeddings_it_learns_from_siglips_once_asked(start, colours, shades, siglip, has_a_model):
    shades.gives_embeddings = shades.gives_confidence = False
    (client := start(colours(*NAMES), model=shades if has_a_model else None)).captioned()
    assert (
        teach(client, dict.fromkeys([0, 3, 6, 9], "red")) | {"is_offered": True, "examples": 0}
        == client.learned()["learning"]
    )
    assert [item["name"] for item in client.find(order="worth")][:3] == ["01.png", "02.png", "04.png"]
    client.post("api/meaning")
    client.until(lambda progress: progress["meaning"]["state"] == "ready" and progress["learning"]["examples"] == 4)
    assert client.get("api/coverage").ok
    assert list(client.shown(show="learned")) == ["12.png"]
    assert {int(item["name"][:2]) % 3 for item in client.find(order="worth")[:2]} == {1, 2}
