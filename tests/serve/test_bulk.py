import pytest

from modcap.serve.review.bulk import Edit


@pytest.mark.parametrize(
    ("edit", "before", "after"),
    [
        (Edit("replace", "man", r"\1 person"), "A Man, a woman", r"A \1 person, a woman"),
        (Edit("replace", "man", "x", match_case=True, whole_words=False), "A Man, a woman", "A Man, a wox"),
        (Edit("replace", "(a.)", ""), "(a.) (ab)", " (ab)"),
        (Edit("replace", "猫", "狗"), "一只猫在", "一只狗在"),
        (Edit("prepend", text="ohwx,"), "A cat", "ohwx, A cat"),
        (Edit("prepend", text="ohwx, "), "ohwx, A cat", "ohwx, A cat"),
        (Edit("prepend", text="a"), "airport", "a airport"),
        (Edit("append", text=", at night"), "A cat", "A cat, at night"),
        (Edit("append", text="at"), "A cat", "A cat at"),
    ],
)
def test_an_edit_takes_its_text_as_typed(edit, before, after):
    assert edit.function()(before) == after


@pytest.fixture
def client(start, colours):
    folder = colours(*(f"{name}.png" for name in "abcde"))
    for name, text in zip("abcd", ["a boat\na red boat", "boat", "a car", "one boat"], strict=True):
        (folder / f"{name}.txt").write_text(text)
    return start(folder, model=None)


def test_only_the_search_is_changed_as_previewed_and_nothing_becomes_checked(client):
    before = client.shown()
    client.check(client.find()[0], *before["a.png"])
    preview = client.preview("replace", find="boat", query={"words": "boat"})
    assert (preview["count"], preview["found"], sum(preview["left"].values())) == (2, 3, 1)
    assert (preview["examples"][1]["runs"], client.shown()) == ([["kept", "one"], ["removed", " boat"]], before)
    client.check(client.find()[3], "typed meanwhile")
    assert client.post("api/bulk", json={"token": preview["token"]}).json() == {"changed": 1, "left": 1}
    assert client.post("api/bulk", json={"token": preview["token"]}).status_code == 409
    client.change_many("prepend", text="ohwx,")
    assert list(client.shown().values()) == [
        ["ohwx, a", "ohwx, a red"],
        ["ohwx, boat"],
        ["ohwx, a car"],
        ["ohwx, typed meanwhile"],
        [],
    ]
    assert list(client.shown(show="checked")) == ["a.png", "d.png"]
    assert client.change_many("accept", first=2)["changed"] == 1
    assert list(client.shown(show="unchecked")) == ["c.png", "e.png"]


def test_one_undo_brings_all_back_even_after_saving_but_spares_a_later_change(client, tmp_path):
    before = client.shown()
    client.change_many("replace", find="boat", text="ship")
    client.save_to_files()
    client.check(client.find()[3], "later")
    batch = client.get("api/progress").json()["batch"]
    assert batch["description"] == "Replaced “boat” with “ship”"
    assert client.post(f"api/bulk/{batch['id']}/undo").json() == {"changed": 2, "left": 1}
    assert (client.shown(), client.get("api/progress").json()["batch"]) == (before | {"d.png": ["later"]}, None)
    assert client.post(f"api/bulk/{batch['id']}/undo").status_code == 409
    client.save_to_files()
    assert (tmp_path / "colours" / "a.txt").read_text() == "a boat\na red boat"


@pytest.mark.parametrize("how", ["a preview", "a redo"])
def test_a_file_that_was_edited_since_the_change_was_thought_of_is_a_conflict(client, tmp_path, how):
    token, item = client.preview("replace", find="car", text="van")["token"], client.find()[2]
    path = f"api/items/{item['id']}"
    if how == "a redo":
        change = client.check(item, "a van").json()["revision"]
        change = client.put(path, json={"undo": change, "revision": change}).json()["revision"]
    (tmp_path / "colours" / "c.txt").write_text("theirs")
    client.plan()
    if how == "a redo":
        client.put(path, json={"undo": change, "revision": change})
    else:
        client.post("api/bulk", json={"token": token})
    assert (client.plan()["files"], [item["own"] for item in client.plan()["conflicts"]]) == (0, [["a van"]])


def test_an_edit_of_a_models_caption_is_undone_even_after_saving(start, colours, shades):
    (client := start(folder := colours("a.png"), model=shades)).captioned()
    client.change_many("prepend", text="typo,")
    client.save_to_files()
    client.post(f"api/bulk/{client.get('api/progress').json()['batch']['id']}/undo")
    client.save_to_files()
    assert ((folder / "a.txt").read_text(), client.shown(show="checked")) == ("shade 150 0 0\n", {})


def test_an_edit_keeps_the_spaces_that_a_writer_chose(start, colours):
    caption = "Un bateau\N{NO-BREAK SPACE}! 船\N{IDEOGRAPHIC SPACE}海"
    ((folder := colours("a.png")) / "a.txt").write_bytes(caption.encode())
    (client := start(folder, model=None)).change_many("prepend", text="ohwx,")
    assert client.shown()["a.png"] == [f"ohwx, {caption}"]
