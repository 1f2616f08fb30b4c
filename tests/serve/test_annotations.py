"""An annotation file is written back in its own form, with all else that it holds."""

import json
from zipfile import ZipFile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modcap.data.images.windows import Window
from modcap.errors import DataError
from modcap.serve.review.annotations import AnnotationFile, Entry


@pytest.fixture
def rewritten(tmp_path):
    def rewrite(name, content, **changed):
        if content is not None:
            (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        copy = tmp_path / f"copy-{name}"
        entries = {Entry(f"{stem}.jpg"): captions for stem, captions in changed.items()}
        AnnotationFile(tmp_path / name, tmp_path).write_copy(copy, entries)
        if content is None:
            return copy
        return copy.read_bytes().decode() if isinstance(content, str) else json.loads(copy.read_bytes())

    return rewrite


def test_a_csv_keeps_every_byte_of_the_rows_that_do_not_change(rewritten):
    head = '\ufeffMy photos\r\n\r\nid;Image;Caption;note\r\n007;"b.jpg";"two\r\nlines";  kept \r\n'
    tail = "\r\n9;c.jpg;last;"
    found = rewritten("a.csv", f"{head}008;a.jpg;old;=1+1\r\n{tail}", a=["new; too"], d=["-5 degrees"])
    assert found == f"""{head}008;a.jpg;"new; too";=1+1\r\n{tail}\r\n;d.jpg;'-5 degrees;\r\n"""


@pytest.mark.parametrize(
    ("captions", "rows"),
    [
        (["one", "2", "three"], ["one,Ann", "2,Bo", "three,Cy"]),
        (["two", "three"], ["two,Bo", "three,Cy"]),
        (["one", "more", "two", "three"], ["one,Ann", "more,Ann", "two,Bo", "three,Cy"]),
    ],
)
def test_each_of_several_captions_stays_in_its_own_row(rewritten, captions, rows):
    found = rewritten("a.csv", "image,caption,by\na.jpg,one,Ann\na.jpg,two,Bo\na.jpg,three,Cy\n", a=captions)
    assert found.splitlines()[1:] == [f"a.jpg,{row}" for row in rows]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.tsv", "file\tcaption_1\tcaption_2\na.jpg\tone\t\n", "file\tcaption_1\tcaption_2\na.jpg\tone\ttwo\n"),
        ("a.csv", "image,captions\na.jpg,['one']\n", "image,captions\na.jpg,\"['one', 'two']\"\n"),
        ("a.csv", "image,caption\na.jpg\n", "image,caption\na.jpg,one\na.jpg,two\n"),
        ("a.txt", "a.jpg#0\tone\nb.jpg#0\tx\n", "a.jpg#0\tone\na.jpg#1\ttwo\nb.jpg#0\tx\n"),
        (
            "a.jsonl",
            '{"image":"b.jpg","text":["x"]}\n{"image":"a.jpg","text":["one"],"n":1.5}',
            '{"image":"b.jpg","text":["x"]}\n{"image": "a.jpg", "text": ["one", "two"], "n": 1.5}\n',
        ),
        ("a.json", '{\n  "a.jpg": "one"\n}\n', '{\n  "a.jpg": [\n    "one",\n    "two"\n  ]\n}\n'),
        (
            "a.json",
            {"version": 2, "data": [{"image": "a.jpg", "caption": "one", "n": 1}]},
            {"version": 2, "data": [{"image": "a.jpg", "caption": text, "n": 1} for text in ("one", "two")]},
        ),
    ],
)
def test_a_second_caption_goes_where_the_files_layout_has_them(rewritten, name, before, after):
    assert rewritten(name, before, a=["one", "two"]) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [("AAA", "BAA"), ("AAAAA", "ABAAA"), ("BAAB", "AAAA")],
)
def test_an_edit_among_equal_captions_moves_no_row(rewritten, before, after):
    def table(captions):
        return "image,caption,id\n" + "".join(f"a.jpg,{text},{id}\n" for id, text in enumerate(captions))

    assert rewritten("a.csv", table(before), a=list(after)) == table(after)


def test_coco_and_karpathy_json_keep_their_ids_and_give_new_ones(rewritten):
    notes = [{"id": 7, "image_id": 3, "caption": "one"}, {"id": 5, "image_id": 3, "caption": "two"}]
    coco = {"info": {"year": 2014}, "images": [{"id": 3, "file_name": "a.jpg", "width": 9}], "annotations": notes}
    assert rewritten("coco.json", coco, a=["1", "two", "three"], b=["new"]) == {
        "info": {"year": 2014},
        "images": [*coco["images"], {"id": 4, "file_name": "b.jpg"}],
        "annotations": [
            {"id": 7, "image_id": 3, "caption": "1"},
            notes[1],
            {"id": 8, "image_id": 3, "caption": "three"},
            {"id": 9, "image_id": 4, "caption": "new"},
        ],
    }
    sentences = [{"raw": "One.", "tokens": ["one"], "sentid": 0}]
    image = {"filename": "a.jpg", "imgid": 0, "split": "val", "sentids": [0], "sentences": sentences}
    (edited,) = rewritten("karpathy.json", {"images": [image]}, a=["One.", "Two boats."])["images"]
    added = {"raw": "Two boats.", "tokens": ["two", "boats"], "sentid": 1}
    assert edited == image | {"sentids": [0, 1], "sentences": [*sentences, added]}


def test_parquet_keeps_its_types(rewritten, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"image": ["a.jpg", "b.jpg"], "n": pyarrow.array([1, 2], "int8"), "text": ["one", "x"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    found = parquet.read_table(rewritten("a.parquet", None, a=["1", "2"], c=["new"]))
    assert found.schema == table.schema
    assert found.to_pydict() == {
        "image": ["a.jpg", "a.jpg", "b.jpg", "c.jpg"],
        "n": [1, 1, 2, None],
        "text": ["1", "2", "x", "new"],
    }


def test_a_workbook_keeps_its_other_cells_and_one_with_formulas_is_refused(rewritten, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes"])
    sheet = book.create_sheet("captions")
    for row in (["image", "caption", "price"], ["a.jpg", "one", 1.5], ["b.jpg", "x", 2]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    found = openpyxl.load_workbook(rewritten("a.xlsx", None, a=["=1+1", "two"]))
    assert list(found["captions"].values)[1:] == [("a.jpg", "=1+1", 1.5), ("b.jpg", "x", 2), ("a.jpg", "two", 1.5)]
    assert (found["captions"]["B2"].data_type, found.active["A1"].value) == ("s", "notes")
    sheet["C3"] = "=C2*2"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="formulas"):
        rewritten("a.xlsx", None, a=["new"])


def test_a_workbook_whose_drop_down_list_would_be_lost_is_refused(rewritten, tmp_path):
    book = openpyxl.Workbook()
    for row in (["image", "caption"], ["a.jpg", "one"]):
        book.active.append(row)
    book.save(tmp_path / "plain.xlsx")
    extension = b"""<extLst><ext uri="{CCE6A557-97BC-4b89-ADB6-D9C93CAAB3DF}"
        xmlns:x14="http://schemas.microsoft.com/office/spreadsheetml/2009/9/main"><x14:dataValidations/></ext></extLst>"""
    with ZipFile(tmp_path / "plain.xlsx") as plain, ZipFile(tmp_path / "a.xlsx", "w") as extended:
        for name in plain.namelist():
            extended.writestr(name, plain.read(name).replace(b"</worksheet>", extension + b"</worksheet>"))
    with pytest.raises(DataError, match="would be lost"), pytest.warns(UserWarning, match="will be removed"):
        rewritten("a.xlsx", None, a=["new"])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ([{"image": "a.jpg", "conversations": [{"from": "gpt", "value": "one"}]}], "not in a column"),
        ({"beach": [{"filename": "a.jpg", "raw": "one"}]}, "NWPU"),
        ({"image": ["a.jpg"], "caption": ["one"]}, "not a list"),
        ({"a.jpg": {"caption": "one", "rating": 5}, "b.jpg": None}, "not a list"),
        ([{"image": "a.jpg", "caption": "one"}], "would not read back"),
    ],
)
def test_what_cannot_be_written_faithfully_is_refused(rewritten, content, reason):
    with pytest.raises(DataError, match=reason):
        rewritten("a.json", content, a=["['a list']"])


def test_a_table_of_tiles_is_edited_by_their_windows(tmp_path):
    head = "image,left,top,width,height,caption\na.tif,0,0,8,8,sea\n"
    (tmp_path / "a.csv").write_text(f"{head}a.tif,8,0,8,8,sea\n")
    changed = {Entry("a.tif", Window(left, 0, 8, 8)): ["sand"] for left in (8, 16)}
    AnnotationFile(tmp_path / "a.csv", tmp_path, is_tiled=True).write_copy(tmp_path / "b.csv", changed)
    assert (tmp_path / "b.csv").read_text() == f"{head}a.tif,8,0,8,8,sand\na.tif,16,0,8,8,sand\n"


@given(
    st.dictionaries(
        st.sampled_from("abc"), st.lists(st.sampled_from(["x", "y", 'a "b", c', "+1\n2"]), min_size=1, max_size=4)
    )
)
def test_any_edit_of_a_csv_reads_back_in_its_order(tmp_path_factory, changed):
    folder = tmp_path_factory.getbasetemp()
    (folder / "a.csv").write_text("image,caption 1,caption 2\na.jpg,x,y\nb.jpg,,y\na.jpg,x,\n")
    entries = {Entry(f"{stem}.jpg"): captions for stem, captions in changed.items()}
    AnnotationFile(folder / "a.csv", folder).write_copy(folder / "b.csv", entries)
    assert (
        AnnotationFile(folder / "b.csv", folder).read()
        == {Entry("a.jpg"): ["x", "y", "x"], Entry("b.jpg"): ["y"]} | entries
    )
