import json

import pytest

import modcap
from modcap.inference.writers.tables import CSV

# Of the five predicted words, four are in the references.
BLEU_1 = pytest.approx(4 / 5)
REFERENCES = {"a.jpg": ["a dog", "one dog"], "b.jpg": ["two boats"]}
ROWS = "a.jpg,a dog,a dog\na.jpg,one dog,a dog\nb.jpg,two boats,two red boats\n"


def bleu(predictions, references=None, **options):
    return modcap.evaluate(predictions, references, metrics=["BLEU"], **options)["Bleu_1"]


@pytest.fixture
def write(tmp_path):
    def write(content, name="a.csv"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "header",
    [
        *("caption,prediction", "text,Generated Caption", "description,blip_prediction", "reference,caption"),
        *("gt_caption,pred_caption", "Ground truth,output", "target,hypothesis"),
    ],
)
def test_a_table_of_truth_and_predictions_scores_the_predictions(write, header):
    table = write(f"image,{header}\n{ROWS}")
    assert [bleu(table, REFERENCES), bleu(table), bleu(table, table)] == [BLEU_1] * 3


@pytest.mark.parametrize("name", ["caption", "generated_caption", "generated_text", "blip2_caption", "output", "pred"])
def test_the_usual_names_of_a_prediction_are_known(write, name):
    assert bleu(write(f"image,{name},score\na.jpg,a dog,1\nb.jpg,two red boats,1"), REFERENCES) == BLEU_1


def test_both_sides_columns_can_be_named(write, cli):
    table = write(f"Bild,Satz,Satz2\n{ROWS}".replace("Satz2", "Modell"))
    flags = ["--columns", "image=Bild", "caption=Satz", "--prediction-columns", "caption=Modell"]
    assert json.loads(cli("evaluate", table, *flags, "--metrics", "BLEU", "--json").out)["Bleu_1"] == BLEU_1


@pytest.mark.parametrize(
    ("header", "references", "message"),
    [
        ("caption,blip_caption", REFERENCES, "predictions could be in any of caption, blip_caption.*--prediction-col"),
        ("pred1,pred2", REFERENCES, "any of pred1, pred2"),
        ("Satz,Modell", REFERENCES, "found: image, Satz, Modell.*--prediction-columns"),
        ("caption,comment", None, "has no references"),
        ("caption,reference,prediction", None, "references could be in any of reference, caption.*--columns"),
    ],
)
def test_columns_are_not_guessed(write, header, references, message):
    with pytest.raises(modcap.ModcapError, match=message):
        bleu(write(f"image,{header}\n{ROWS}"), references)


def test_the_truth_scored_against_itself_is_pointed_out(write, capsys):
    bleu(write("image,caption,blip\na.jpg,a dog,a cat\nb.jpg,two boats,a ship"), REFERENCES)
    assert "--prediction-columns" in capsys.readouterr().err


@pytest.mark.parametrize("lacking", [{}, {"prediction": None}, {"prediction": float("nan")}])
def test_a_row_without_a_prediction_scores_nothing(write, lacking, capsys):
    rows = [{"image": "a", "caption": "a dog", "prediction": "A dog"}, {"image": "b", "caption": "nan", **lacking}]
    assert modcap.evaluate(write(rows, "a.json"), metrics=["ROUGE_L"]) == {"ROUGE_L": 0.5}
    assert "score 0, for: b" in capsys.readouterr().err


def test_one_table_is_scored_on_the_split_that_has_predictions(write):
    rows = ROWS.replace("\n", ",test\n")
    assert bleu(write(f"image,caption,prediction,split\n{rows}c.jpg,a cat,,train")) == BLEU_1
    assert bleu(write(f"image,caption,prediction,split\n{rows}c.jpg,a cat,a cow,train"), split="test") == BLEU_1


@pytest.mark.parametrize("start", ["", "photos/", "../photos/", "/home/me/photos/", "C:/photos/"])
@pytest.mark.parametrize("slash", ["/", "\\"])
def test_what_caption_wrote_is_scored_where_folders_hold_the_same_names(write, tmp_path, start, slash):
    rows = ["test/cat/1.png,a dog,test", "test/dog/1.png,two boats,test", "train/cat/1.png,a cat,train"]
    references, output = write("\n".join(["image,caption,split", *rows])), tmp_path / "said.csv"
    said = {"test/cat/1.png": "a dog", "test/dog/1.png": "two red boats", "train/cat/1.png": "a cow"}
    written = [{"image": (start + name).replace("/", slash), "caption": text} for name, text in said.items()]
    CSV().write(output, iter(written[:2]))
    assert bleu(output, references) == BLEU_1
    CSV().write(output, iter(written))
    assert bleu(output, references) == bleu(output, references, split="test") == BLEU_1


def test_our_own_csv_is_scored_under_names_that_a_spreadsheet_would_run(tmp_path):
    said = {"-a.jpg": "=a dog", "@b.jpg": "+two boats"}
    CSV().write(tmp_path / "a.csv", iter([{"image": name, "caption": text} for name, text in said.items()]))
    assert modcap.evaluate(tmp_path / "a.csv", said, metrics=["ROUGE_L"]) == {"ROUGE_L": 1}


def test_names_from_two_places_meet_at_the_images(tmp_path):
    for name in ("a", "b"):
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "1.png").touch()
    said = {"images/a/1.png": "a dog", "images/b/1.png": "two red boats"}
    references = {"survey/a/1.png": "a dog", "survey/b/1.png": "two boats"}
    assert bleu(said, references, images=tmp_path / "images") == BLEU_1
    with pytest.raises(modcap.ModcapError, match="pass --images"):
        bleu(said, references)


def coco(write, images):
    notes = [{"image_id": key, "caption": text} for key, text in zip(images, ("a dog", "two boats"), strict=True)]
    entries = [{"id": key, "file_name": name} for key, name in images.items()]
    return write({"images": entries, "annotations": notes}, "coco.json")


@pytest.mark.parametrize(
    ("keys", "images"),
    [
        ((7, 8), {7: "a.jpg", 8: "b.jpg"}),
        ((7.0, "8.00"), {7: "a.jpg", 8: "b.jpg"}),
        (("007", "000000000008"), {7: "a.jpg", 8: "b.jpg"}),
        ((7, 8), {"007": "a.jpg", "008": "b.jpg"}),
        ((7, 8), {"x": "007.jpg", "y": "008.jpg"}),
        (("val/COCO_val2014_000000000007.jpg", "0008.jpg"), {7: "7", 8: "8"}),
        (("7", "007"), {"7": "a.jpg", "007": "b.jpg"}),
        ((8, 7), {8: "7.jpg", 7: "8.jpg"}),  # Ids win,
        (("08", "07"), {7: "08.jpg", 8: "07.jpg"}),  # unless only the names are spelled so,
        ((1, 2), {0: "1.tif", 1: "2.tif"}),  # or only the names fit them all.
        (("-a.jpg", "C:\\photos\\B.JPG"), {7: "-a.jpg", 8: "b.jpg"}),
        (("/photos/x/cat/1.jpg", "/photos/y/cat/1.jpg"), {"x/cat/1.jpg": "1.jpg", "y/cat/1": "1.jpg"}),  # A run's.
        (("my dog.jpg", "b.jpg"), {7: "/data/upload/1/0a1b2c3d-my_dog.jpg", 8: "/data/upload/1/0a1b2c3e-b.jpg"}),
    ],
)
def test_ids_match_as_they_are_meant(write, keys, images):
    assert bleu(dict(zip(keys, ("a dog", "two red boats"), strict=True)), coco(write, images)) == BLEU_1


@pytest.mark.parametrize(
    ("keys", "images", "message"),
    [
        ((7, "007"), {"07": "a.jpg", "007": "b.jpg"}, r"several images: 7 \(007 or 07\)"),
        (("a.jpg", 8), {7: "x/a.jpg", 8: "y/a.jpg"}, r"several images: a.jpg \(7 or 8\)"),
        ((7, "007"), {7: "a.jpg", 8: "b.jpg"}, "predicted more than once: 7"),
        (("2024/a.jpg", "b.jpg"), {7: "2023/a.jpg", 8: "b.jpg"}, "(?s)references: 2024/a.jpg.*another folder"),
        (("2024/7.jpg", "b.jpg"), {"x": "2023/007.jpg", "y": "b.jpg"}, "references: 2024/7.jpg"),
        (("2024/a.jpg", "b.jpg"), {"2023/a.jpg": "a.jpg", "b": "b.jpg"}, "references: 2024/a.jpg"),
        (("1.23457E+11", 8), {123456789012: "a.jpg", 8: "b.jpg"}, "rounded by a spreadsheet"),
    ],
)
def test_ids_that_cannot_match_say_why(write, keys, images, message):
    with pytest.raises(modcap.ModcapError, match=message):
        bleu(dict.fromkeys(keys, "a dog"), coco(write, images))
