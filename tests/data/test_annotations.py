import json

import openpyxl
import pytest

from modcap.data.annotations.reading import read_annotations
from modcap.errors import DataError
from modcap.inference.writers.tables import CSV

TRUTH = {"a.png": ("A boat, moored.", "小船"), "b.png": ('The "red" roof',)}
LONG = 'image,caption\na.png,"A boat, moored."\nb.png,"The ""red"" roof"\na.png,小船\n'
PAIRS = [(name, text) for name, texts in TRUTH.items() for text in texts]
ROWS = [{"image": name, "caption": text} for name, text in PAIRS]
TEXTS = {
    "under_a_key.json": json.dumps({"id": "v1", "description": "Boats", "licenses": [{"id": 1}], "data": ROWS}),
    "under_images.json": json.dumps({"images": ROWS}),
    "under_annotations.json": json.dumps({"annotations": [{"image_id": n, "caption": text} for n, text in PAIRS]}),
    "under_splits.json": json.dumps({"train": ROWS[:2], "test": ROWS[2:]}),
    "by_row_label.json": json.dumps(dict(enumerate(ROWS))),
    "by_image.json": json.dumps({name: {"id": 1, "caption": texts} for name, texts in TRUTH.items()}),
    "ragged.csv": 'image,caption_1,caption_2\na.png,"A boat, moored.",小船\nb.png,The "red" roof\n',
    "few_notes.csv": LONG.replace("caption", "caption,note").replace("小船", "小船,check"),
    "long.csv": LONG,
    "excel.CSV": "\ufeff" + LONG.replace("\n", "\r\n"),
    "titled.csv": "Survey 2024\n\n" + LONG.replace("image,caption", " File Name , TEXT ") + ",\n\n",
    "joined.csv": LONG.replace("\nb.png", "\nimage,caption\nb.png"),
    "wide.csv": 'id;filename;caption_1;Caption 2;\n1;a.png;A boat, moored.;小船;\n2;b.png;The "red" roof;;\n',
    "pandas.csv": """,image,captions\n0,a.png,"['A boat, moored.', '小船']"\n1,b.png,"['The ""red"" roof']"\n""",
    "tabs.tsv": 'text\tfile_name\nA boat, moored.\ta.png\n小船\ta.png\nThe "red" roof\tb.png',
    "pipes.csv": 'image_name| number| comment\na.png| 0| A boat, moored.\na.png| 1| 小船\nb.png| 0| The "red" roof',
    "flickr.txt": 'Captions\n\na.png#0\tA boat, moored.\na.png#1\t小船\n\nb.png#0\tThe "red" roof\n',
    "quoted.txt": '"a.png#0"\t"A boat, moored."\n"a.png#1"\t"小船"\nb.png#0\t"The ""red"" roof"\n',
    "lines.jsonl": "\n\n".join(json.dumps({"file_name": name, "text": texts}) for name, texts in TRUTH.items()),
    "lines.json": "\r".join(json.dumps({"file": name, "alt_text": texts}) for name, texts in TRUTH.items()),
    "alt.csv": LONG.replace("caption", "alt"),
    "columns.json": json.dumps({"image": list(TRUTH), "caption": list(TRUTH.values())}),
    "pandas.json": json.dumps({"image": dict(enumerate(TRUTH)), "caption": dict(enumerate(TRUTH.values()))}),
    "mapping.json": json.dumps(TRUTH),
    "list.json": json.dumps([{"image": name, "caption": text} for name, texts in TRUTH.items() for text in texts]),
    "karpathy.json": json.dumps(
        {"images": [{"filename": n, "sentences": [{"raw": t} for t in ts]} for n, ts in TRUTH.items()]}
    ),
    "nwpu.json": json.dumps(
        {"port": [{"filename": n, **dict(zip(("raw", "raw_1"), ts, strict=False))} for n, ts in TRUTH.items()]}
    ),
    "coco.json": json.dumps(
        {
            "images": [{"id": name[0], "file_name": name} for name in TRUTH],
            "annotations": [{"image_id": name[0], "caption": text} for name, texts in TRUTH.items() for text in texts],
        }
    ),
}


def read(path, **options):
    return {record.image.name: record.captions for record in read_annotations(path, **options)}


@pytest.mark.parametrize("name", TEXTS)
def test_every_format_gives_the_same_records(tmp_path, name):
    (tmp_path / name).write_bytes(TEXTS[name].encode())
    assert read(tmp_path / name) == TRUTH


@pytest.mark.parametrize("gap", ["\t", " "])
@pytest.mark.parametrize("key", ["{}.jpg#0", "{}.jpg#enc#0", "{}#0", "{}#zhc#1", "{}.JPG", "{}"])
def test_a_token_file_may_have_any_usual_key(tmp_path, key, gap):
    lines = [("10_a", "Bus #5 in town"), ("10_a", "A copy of b.jpg#1 here, again"), ("x/2", "小船")]
    (tmp_path / "a.txt").write_bytes("".join(f"{key.format(name)}{gap}{text}\r\n" for name, text in lines).encode())
    name = key.partition("#")[0]
    assert {record.id: record.captions for record in read_annotations(tmp_path / "a.txt")} == {
        name.format("10_a"): (lines[0][1], lines[1][1]),
        name.format("x/2"): ("小船",),
    }


@pytest.mark.parametrize("text", ["image,caption\na.png,Bus#5 in town", "image\tcaption\na.png\tBus#5 in town"])
def test_a_table_is_not_taken_for_a_token_file(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read(tmp_path / "a.txt") == {"a.png": ("Bus#5 in town",)}


def test_rows_under_the_names_of_splits_are_in_those_splits(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": ROWS[:2], "validation": ROWS[2:]}))
    assert [record.split for record in read_annotations(tmp_path / "a.json")] == ["train", "val"]


def test_our_own_csv_reads_back_what_a_spreadsheet_would_run(tmp_path):
    said = {f"{sign}a.png": f"{sign}5 degrees" for sign in "-+=@"} | {"'b.png": "'Tis a boat"}
    CSV().write(tmp_path / "a.csv", iter([{"image": name, "caption": text} for name, text in said.items()]))
    assert read(tmp_path / "a.csv") == {name: (text,) for name, text in said.items()}


def test_a_row_may_stop_at_its_images_name(tmp_path):
    (tmp_path / "a.csv").write_text("image,caption\na.png,A boat\nb.png,\nmy roof.png\n17\n")
    assert read(tmp_path / "a.csv") == {"a.png": ("A boat",), "b.png": (), "my roof.png": (), "17": ()}


@pytest.mark.parametrize("form", ["coco", "karpathy", "rows", "csv"])
def test_captions_that_the_file_marks_as_unfit_are_left_out_and_counted(tmp_path, capsys, form):
    marks = [("a", "A boat", False, False), ("a", "thanks", True, False), ("b", "Too dark", False, True)]
    rows = [dict(zip(("image_id", "caption", "is_rejected", "is_precanned"), row, strict=True)) for row in marks]
    sentences = {name: [row | {"raw": row["caption"]} for row in rows if row["image_id"] == name] for name in "ab"}
    forms = {
        "coco": {"images": [{"id": "a"}, {"id": "b"}], "annotations": rows},
        "karpathy": {"images": [{"filename": name, "sentences": own} for name, own in sentences.items()]},
        "rows": rows,
    }
    if form == "csv":
        CSV().write(path := tmp_path / "a.csv", iter(rows))
    else:
        (path := tmp_path / "a.json").write_text(json.dumps(forms[form]))
    assert read(path) == {"a": ("A boat",), "b": ()}
    assert "(2): 1 rejected, 1 canned" in capsys.readouterr().err


def test_a_workbook_with_notes_a_title_and_numbers_for_names(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Data")
    for row in (
        ["Survey"],
        [],
        [None, "Image", "Caption", "Class", "Split"],
        [None, 17.0, "A boat", "Port", "Validation"],
    ):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    (record,) = read_annotations(tmp_path / "a.xlsx")
    assert record[:5] == ("17", tmp_path / "17", ("A boat",), "val", "port")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="Put them on one sheet"):
        read_annotations(tmp_path / "a.xlsx")


def test_a_hugging_face_folder_takes_its_splits_from_folder_names(tmp_path):
    for split in ("train", "validation"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "metadata.jsonl").write_text('{"file_name": "1.png", "text": "a boat"}')
    assert [(r.id, r.image, r.split) for r in read_annotations(tmp_path)] == [
        ("train/1.png", tmp_path / "train/1.png", "train"),
        ("validation/1.png", tmp_path / "validation/1.png", "val"),
    ]


def test_labels_and_numbers_are_read_however_they_are_typed(tmp_path):
    rows = "image,caption,split,class\n17.0,a,Train.,Cafe\N{COMBINING ACUTE ACCENT}\n17,b, TRAIN,café"
    (tmp_path / "a.csv").write_bytes(rows.encode())
    assert [record[:5] for record in read_annotations(tmp_path / "a.csv")] == [
        ("17", tmp_path / "17", ("a", "b"), "train", "café")
    ]


def test_a_missing_value_is_no_caption_but_a_word_is(tmp_path, capsys):
    lines = ['{"image": "a", "text": NaN}', '{"image": "b", "text": null}', '{"image": "c"}']
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"image": "d", "text": "NA"}']))
    assert read(tmp_path / "a.jsonl") == {"a": (), "b": (), "c": (), "d": ("NA",)}
    assert '"NA" is read as a caption' in capsys.readouterr().err


def test_one_line_of_json_lines_is_one_row(tmp_path):
    (tmp_path / "a.json").write_text('{"image": "a.png", "caption": "A boat"}\n')
    assert read(tmp_path / "a.json") == {"a.png": ("A boat",)}


def test_a_huge_cell_in_another_column_does_no_harm(tmp_path):
    outline = "1 2,\n" * 100_000
    (tmp_path / "a.csv").write_text(f'image,outline,caption\na.png,"{outline}",A boat\n')
    assert read(tmp_path / "a.csv") == {"a.png": ("A boat",)}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_deeply_nested_json_is_named(tmp_path, name):
    (tmp_path / name).write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(DataError, match="nested too deeply"):
        read_annotations(tmp_path / name)


def test_other_columns_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text('Bild,Satz,caption\na.png,"Ein Boot\nim Hafen",ignored\n')
    assert read(tmp_path / "a.csv", columns=dict(image="bild", caption="Satz")) == {"a.png": ("Ein Boot\nim Hafen",)}
    with pytest.raises(DataError, match='no column "Ort"'):
        read(tmp_path / "a.csv", columns=dict(image="bild", group="Ort"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"Bild,Satz\na.png,Boot", "found: Bild, Satz.*--columns"),
        ("a.csv", b"image,caption\na.png,A boat, moored", "row 2 has more cells"),
        ("a.csv", b'image,caption\na.png,"A boat\nb.png,A roof\n', "row 2: a quote opens"),
        ("a.csv", b"image,caption\na.png,A boat\n,A ship", "row 3 names no image"),
        ("a.csv", b"image,caption,class\na.png,A boat,port\na.png,A ship,farm", 'row 3: a.png has the scene "farm"'),
        ("a.csv", b"image,caption\na.png,caf\xe9", "Save it as UTF-8"),
        ("a.csv", b"image,caption\n", "lists no images"),
        ("a.jsonl", b'{"image": "a", "text": "b"}\n{"image"', "line 2 is not valid JSON"),
        ("a.json", b'{"images": [{"filename": "a"}]}', "entry 1 .* 'sentences' is missing"),
        ("a.json", b'{"images": [], "annotations": [{"image_id": 7, "caption": "a"}]}', "not among .*: 7"),
        ("a.txt", b"a.png#0\tA boat\ta remark", "line 1: expected"),
        ("a.json", b'{"images": [{"filename": "a", "sentences": [{"raw": null}]}]}', "has None where text"),
        ("a.xlsx", b"image,caption", "not an Excel workbook"),
        ("a.json", b'[{"image": "a", "Satz": "b"}]', "no caption column among image, Satz.*--columns"),
        ("a.json", b'{"image": ["a", "b"], "text": ["c"]}', "columns differ in length"),
        ("a.csv", b"image| n| caption\na.png| 0| A boat\na.png| 1  A ship", "row 3 lacks a separator"),
        ("a.csv", b"image,caption\na.png A boat\nb.png,A roof\nc.png;Lake", "row 2 lacks a separator.*rows: 4"),
        ("a.csv", b"image,caption,class\na.png,A boat,port\nb.png,A barn farm", "row 3 lacks a separator"),
        ("a.csv", b"a.png,A boat\nimage,caption\nz.png,A roof", "row 1 names an image above the header"),
        ("a.txt", b"a.png#0A boat\na.png#1\tA ship", "line 1: expected"),
        ("a.txt", b"a.png\tA boat, moored\n2 days ago", "line 2: expected"),
        ("a.tsv", b"Bild\tSatz\na.png\tBoot", "found: Bild, Satz.*--columns"),
        ("a.json", b'{"a.png": "A boat", "a.png": "A ship"}', 'the key "a.png" twice'),
        ("a.json", json.dumps({"old": ROWS, "new": ROWS}).encode(), "under any of old, new"),
        ("a.docx", b"", "expected a .csv"),
    ],
)
def test_an_ambiguous_or_damaged_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_annotations(tmp_path / name)
