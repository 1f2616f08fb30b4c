import csv
import json

import pytest

from modcap.data.datasets.custom import Custom
from modcap.errors import DataError


def read(folder, entries, images, **options):
    for name in images:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    if entries:
        (folder / "a.json").write_text(json.dumps(entries))
    records = Custom(str(next(folder.glob("a.*"))), **options).located()
    return {record.image.relative_to(folder).as_posix(): record.captions for record in records}


def conversation(*turns):
    return [{"from": "gpt" if number % 2 else "human", "value": text} for number, text in enumerate(turns)]


def test_a_llava_conversations_first_answer_is_the_caption(tmp_path, capsys):
    entries = [
        {"id": "1", "image": "x.png", "conversations": conversation("<image>\nDescribe it.", "A boat.", "Red?", "No.")},
        {"id": "2", "conversations": conversation("What is 2 + 2?", "4")},
        {"id": "3", "image": ["x.png"], "conversations": conversation("<image>", "A ship.")},
    ]
    assert read(tmp_path, entries, ["x.png"]) == {"x.png": ("A boat.", "A ship.")}
    said = capsys.readouterr().err
    assert "no image (1)" in said
    assert "have several (1)" in said


def messages(question, answer):
    turns = {"system": "Be brief.", "user": question, "assistant": answer}
    return [{"role": role, "content": content} for role, content in turns.items()]


ANSWER = [{"type": "text", "text": "A boat."}]


@pytest.mark.parametrize(
    "entry",
    [
        {"conversations": conversation("<image>", "A boat."), "images": ["x.png"]},
        {"id": 4, "messages": messages("<image>", "A boat."), "images": ["x.png"]},
        {"messages": messages("<image>", "A boat."), "image": "x.png"},
        {"messages": messages([{"type": "image", "text": None}], ANSWER), "images": ["x.png"]},
        {"messages": messages([{"type": "image", "image": "x.png"}, {"type": "text", "text": "?"}], ANSWER)},
        {"messages": messages([{"type": "image_url", "image_url": {"url": "x.png"}}], "A boat.")},
    ],
)
def test_chat_rows_give_their_image_and_their_answer(tmp_path, entry):
    assert read(tmp_path, [entry], ["x.png"]) == {"x.png": ("A boat.",)}
    assert read(tmp_path, {"id": "v1", "description": "Boats", "data": [entry]}, []) == {"x.png": ("A boat.",)}


def typed(*texts, name="caption", cancelled=False, **position):
    result = {"from_name": name, "type": "textarea", "value": {"text": list(texts), **position}}
    return {"was_cancelled": cancelled, "result": [result]}


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/1a2b3c4d-my_boat_2.png", "my boat (2).png"),
        ("/data/upload/3/1a2b3c4d-boat.png", "1a2b3c4d-boat.png"),
        ("/data/local-files/?d=port/my%20boat+1.png", "port/my boat+1.png"),
        ("s3://bucket/port/20240101-boat.png?signature=1", "port/20240101-boat.png"),
    ],
)
def test_label_studios_addresses_find_their_files(tmp_path, address, file):
    tasks = [{"id": 1, "data": {"captioning": address}, "annotations": [typed("A boat.")]}]
    assert read(tmp_path, tasks, [file]) == {file: ("A boat.",)}


def test_an_exports_paths_may_begin_above_the_images_folder(tmp_path):
    said = {"a/1.png": "A barn.", "b/1.png": "A lake."}
    tasks = [{"data": {"image": f"/data/local-files/?d=survey/{n}"}, "annotations": [typed(said[n])]} for n in said]
    assert read(tmp_path, tasks, said) == {name: (text,) for name, text in said.items()}


def test_only_what_annotators_said_of_the_whole_image_is_a_caption(tmp_path):
    said = [typed("A boat.", "A ship."), typed("Skipped", cancelled=True), typed("Mast", x=1), typed("Hm", name="note")]
    tasks = [
        {"data": {"image": "x.png", "caption": "A draft"}, "annotations": said, "predictions": [typed("A guess")]},
        {"data": {"image": "y.png", "caption": "A draft"}, "annotations": []},
    ]
    assert read(tmp_path, tasks, []) == {"x.png": ("A boat.", "A ship."), "y.png": ()}
    assert read(tmp_path, tasks, [], columns={"caption": "note"}) == {"x.png": ("Hm",), "y.png": ()}


@pytest.mark.parametrize("captions", ['["A boat.", "A ship."]', '{"text": ["A boat.", "A ship."]}'])
def test_label_studios_flat_export(tmp_path, captions):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["annotation_id", "annotator", "caption", "captioning", "id"])
        csv.writer(file).writerow([5, 1, captions, "/data/upload/3/1a2b3c4d-x.png", 9])
    assert read(tmp_path, None, ["x.png"]) == {"x.png": ("A boat.", "A ship.")}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"image": "x.png", "conversations": [{"value": "A boat."}]}, "entry 1: 'from' is missing"),
        ({"image": ["x.png", "y.png"], "conversations": conversation("?", "Two.")}, "entry 1: expected .* one image"),
        ({"images": ["x.png", "y.png"], "messages": messages("?", "Two.")}, "entry 1: expected .* one image"),
        ({"messages": messages([{"image_url": "data:image/png;base64,AA"}], "A")}, "entry 1 .* as a file"),
        ({"data": {"left": "x.png", "right": "y.png"}, "annotations": []}, "left, right .* --columns image=NAME"),
        ({"data": {"image": "x.png"}, "annotations": ["A boat."]}, "entry 1 has the wrong form"),
        ({"data": {"image": "x.png"}, "annotations": [typed("A boat.", name=None)]}, "entry 1 has the wrong form"),
    ],
)
def test_a_damaged_entry_is_named(tmp_path, entry, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, [entry], [])
