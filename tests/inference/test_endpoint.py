"""``openai:NAME`` against a stand-in on loopback."""

import io
import json
import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner, ModcapError
from modcap.inference import Caption
from modcap.inference.backends.endpoint import without_thinking

chat_client = pytest.importorskip("modcap.inference.backends.chat_client")

KEY = "sk-0123456789abcdef"
REDS = range(10, 130, 10)
RIGHT = {f"photos/{red:03}.png": f"Red {red}." for red in REDS}


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODCAP_API_KEY", KEY)
    monkeypatch.setattr(chat_client, "FIRST_WAIT", 0.001)
    Path("photos").mkdir()
    for red in REDS:
        Image.new("RGB", (32, 16), (red, 0, 0)).save(f"photos/{red:03}.png")


@pytest.fixture
def server(stand_in):
    with stand_in() as server:
        yield server


@pytest.fixture
def job(cli, server):
    def run(*flags, url=server.url, model="openai:gemma3:4b", **expected):
        return cli("caption", model, "photos", "--endpoint", url, "--output", "out.json", *flags, **expected).err

    return run


def written():
    return {row["image"]: row["caption"] for row in json.loads(Path("out.json").read_text())}


def failing(reds, answer):
    return lambda request: answer if request.red in reds else f"Red {request.red}."


def error(status, message, headers=(), **more):
    return status, {"error": {"message": message, **more}}, headers


def test_requests_overlap_up_to_the_batch_size_and_a_slow_one_holds_up_no_other(job, server):
    in_hand, counts, three, last = set(), [], threading.Barrier(3), threading.Event()

    def answer(request):
        in_hand.add(request.red)
        counts.append(len(in_hand))
        if request.red <= 30:
            three.wait(30)
        if request.red == 90:
            last.set()
        in_time = request.red != 10 or last.wait(30)  # The first answer waits for a picture two batches later.
        in_hand.remove(request.red)
        return f"Red {request.red}." if in_time else "Held up."

    server.answer = answer
    job("--batch-size", 3)
    assert list(written().items()) == list(RIGHT.items())
    assert (max(counts), len(server.requests)) == (3, 12)
    assert {request.body["model"] for request in server.requests} == {"gemma3:4b"}


@pytest.mark.parametrize("header", ["0.3", "1", "date"])
def test_a_retry_waits_as_long_as_the_server_asks(server, header):
    busy = [error(429, "slow down", {"Retry-After": formatdate(time.time() + 2) if header == "date" else header})]
    start, server.answer = time.monotonic(), lambda request: busy.pop() if busy else "A cat."
    assert Captioner.load("openai:m", endpoint=server.url).caption("photos/010.png")[0].text == "A cat."
    first, second = (request.time for request in server.requests)
    assert second - start >= 1 if header == "date" else second - first >= float(header)


def test_a_fault_that_passes_costs_nothing(job, server):
    faults = {20: [None, error(502, "gateway")], 70: [error(429, "busy")] * 6}
    server.answer = lambda request: faults[request.red].pop() if faults.get(request.red) else f"Red {request.red}."
    job()
    assert written() == RIGHT


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (error(400, "bad image"), "the server answered 400: bad image."),
        (error(403, "flagged"), "403: flagged"),
        (error(500, f"crashed with {KEY}"), "500: crashed with ***"),
        (None, "did not answer"),
        ((200, "<html>"), "gave no caption"),
        ((200, {"choices": []}), "gave no caption"),
        ({"message": {"content": None, "refusal": "I cannot."}}, "I cannot"),
        (f"The key {KEY} has expired.", "The key *** has expired"),
        (" \n", "empty caption"),
        ({"message": {"content": None, "reasoning_content": "Hm."}, "finish_reason": "stop"}, "empty caption"),
        ("<think>It may be a", "thinking, and no answer"),
        ({"message": {"content": "A cat on a"}, "finish_reason": "length"}, "cut off"),
        ({"message": {"content": "A cat on a"}, "finish_reason": "content_filter"}, "content_filter"),
    ],
)
def test_one_images_failure_costs_only_itself(job, server, answer, reason):
    server.answer = failing([50], answer)
    heading, failure = job(fails=True).splitlines()[-2:]
    assert "1 of 12 images" in heading
    assert failure.startswith("- photos/050.png: ")
    assert reason in failure
    assert written() == {name: caption for name, caption in RIGHT.items() if name != "photos/050.png"}


def test_a_name_that_the_server_refuses_costs_only_its_image(job, server):
    server.answer = lambda request: error(400, "flagged") if "050" in request.prompt else "A cat."
    assert "1 of 12 images" in job("--prompt", "Describe {name}.", fails=True)


def test_many_failures_in_a_row_do_not_stop_a_server_that_works(job, server):
    server.answer = failing(range(10, 120), error(400, "flagged"))
    assert "11 of 12 images" in job(fails=True)
    assert written() == {"photos/120.png": "Red 120."}


@pytest.mark.parametrize(
    ("answer", "cure"),
    [
        (error(401, f"Incorrect key {KEY[:9]}..."), "answered 401. Check the key in MODCAP_API_KEY"),
        (error(429, "no credit", code="insufficient_quota"), "no credit"),
        (error(429, "tomorrow", {"Retry-After": "86400"}), "try again later"),
        (error(500, "image input is not supported"), "that the model takes images"),
        (None, "See that the server runs"),
    ],
)
def test_a_fault_of_the_server_stops_the_job_which_then_resumes(job, server, answer, cure):
    server.answer = failing(range(40, 256), answer)
    said = job("--batch-size", 1, fails=True)
    assert cure in said
    assert KEY[:9] not in said
    assert not {request.red for request in server.requests} & set(range(90, 130))
    server.requests, server.answer = [], failing([], None)
    job("--resume", "--length", "short", url=f"{server.url}/")
    assert written() == RIGHT
    assert min(request.red for request in server.requests) == 40
    assert not [file for file in Path().glob("*.json*") if KEY.encode() in file.read_bytes()]


def test_an_interrupted_job_goes_on_replacing_sidecars(cli, server, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", "cache")
    sidecars = [Path(name).with_suffix(".txt") for name in RIGHT]
    for sidecar in sidecars:
        sidecar.write_text("Old.")
    command = ["caption", "openai:m", "photos", "--endpoint", server.url, "--sidecar", "--overwrite"]
    server.answer = failing(range(50, 256), error(401, "expired"))
    cli(*command, fails=True)
    server.answer = failing([], None)
    assert "Captioned 8 images" in cli(*command, "--resume").err
    assert [sidecar.read_text().strip() for sidecar in sidecars] == list(RIGHT.values())


def test_a_dead_server_stops_the_job(job, stand_in):
    with stand_in() as gone:
        pass
    assert f"{gone.url} did not answer" in job(url=gone.url, fails=True)
    with stand_in(gone.server_port):
        job("--resume", url=gone.url)
    assert written() == RIGHT


def test_a_server_that_hangs_stops_the_job(job, server, monkeypatch):
    monkeypatch.setattr(chat_client, "TIMEOUT", 0.1)
    server.answer = lambda request: time.sleep(2)
    assert "did not answer in time. See its log. If it is slow, try --batch-size 1" in job(fails=True)


def test_a_job_does_not_resume_with_another_model_or_wording(job, server):
    job("--prepend", "ohwx,")
    assert "another model" in job("--resume", "--prepend", "ohwx,", model="openai:other", fails=True)
    assert "--prepend ohwx," in job("--resume", fails=True)
    assert "--length unset" in job("--resume", "--prepend", "ohwx,", "--length", "long", fails=True)


@pytest.mark.parametrize("output", [["--output", "out.json"], ["--sidecar"]])
def test_a_mistyped_address_can_be_put_right_in_the_same_command(cli, server, monkeypatch, output):
    monkeypatch.setenv("MODCAP_CACHE", "cache")
    command = ["caption", "openai:m", "photos", *output, "--resume", "--endpoint"]
    cli(*command, server.url.removesuffix("/v1"), fails=True)
    assert "Captioned 12 images" in cli(*command, server.url).err


def test_ctrl_c_waits_for_no_answer_and_the_job_needs_no_torch(server):
    asked, over = threading.Event(), threading.Event()
    server.answer = lambda request: (asked.set(), over.wait(120))[0]
    code = "import sys; sys.modules['torch'] = sys.modules['mmengine'] = None; from modcap.cli import main; main()"
    command = ["caption", "openai:m", "photos", "--endpoint", server.url, "--output", "out.csv"]
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {code}"
    with subprocess.Popen([sys.executable, "-c", code, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1] == "error: interrupted. Add --resume to go on.\n"
        finally:
            over.set()


def test_a_picture_goes_upright_and_small_with_no_metadata(server):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "private maker"  # It is to be turned a quarter.
    private = {"exif": exif, "comment": "private comment", "xmp": b"<private/>"}
    Image.new("RGB", (2000, 1000)).save("private-large.jpg", **private)
    Image.new("RGB", (200, 100)).save("private-small.jpg", **private)
    sources = ["private-large.jpg", "private-small.jpg", Image.open("private-small.jpg")]
    Captioner.load("openai:m", endpoint=server.url).caption(sources, batch_size=1)
    for request, size in zip(server.requests, [(512, 1024), (100, 200), (100, 200)], strict=True):
        sent = Image.open(io.BytesIO(request.jpeg))
        assert (sent.size, [marker for marker, _ in sent.applist]) == (size, ["APP0"])
        assert "private" not in f"{request.body}{request.headers}"


@pytest.mark.parametrize("key", [KEY, ""])
def test_nothing_else_in_the_environment_is_sent_or_obeyed(job, server, stand_in, monkeypatch, key):
    monkeypatch.setenv("MODCAP_API_KEY", f"{key}\n")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: foreign\nX-Secret: foreign\nHost: foreign")
    with stand_in() as other:
        for name in ("OPENAI_BASE_URL", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, other.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        job()
        server.answer = lambda request: (307, "", {"Location": f"{other.url}/chat/completions"})
        assert "No redirect is followed" in job(fails=True)
    assert other.requests == []
    assert {request.headers["Authorization"] for request in server.requests} == {f"Bearer {key}" if key else None}
    assert not any("foreign" in str(request.headers) for request in server.requests)


def test_a_default_that_the_model_refuses_is_dropped_but_not_a_users_setting(job, server):
    def answer(request):
        refused = sorted(request.body.keys() & {"max_tokens", "temperature"})
        return error(400, f"Unsupported parameter: '{refused[0]}'") if refused else f"Red {request.red}."

    server.answer = answer
    job("--batch-size", 1)
    assert (written(), len(server.requests), server.requests[0].body["temperature"]) == (RIGHT, 14, 0)
    assert "Unsupported parameter: 'temperature'" in job("--temperature", 0.5, fails=True)


def test_a_small_context_is_not_asked_for_more_tokens_than_it_has(job, server):
    too_many = error(400, "This model's maximum context length is 4096 tokens. However, you requested 4700 tokens.")
    server.answer = lambda request: too_many if "max_tokens" in request.body else f"Red {request.red}."
    job()
    assert (written(), server.requests[-1].body["temperature"]) == (RIGHT, 0)


@pytest.mark.parametrize(
    "text",
    [
        "<think>\nA dog? No.\n</think>\n\nA cat.",
        "A dog? No.</think>A cat.",
        "<THINKING>Hm.</THINKING> <thought>Hm.</thought> A cat. <think>Or",
        "[THINK]Hm.[/THINK]A cat.",
        "◁think▷Hm.◁/think▷A cat.",
        "<unused94>thought\nHm.<unused95>A cat.",
        "<|channel>thought\nHm.<channel|>A cat.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>A cat.",
        "<think>Hm.</think><answer><|begin_of_box|>A cat.<|end_of_box|></answer>",
    ],
)
def test_thinking_is_no_part_of_a_caption(text):
    assert without_thinking(text) == "A cat."


def test_thinking_in_a_part_of_its_own_is_left_there(server):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "<think>Hm.</think>I think: 猫。"}]
    server.answer = lambda request: {"message": {"content": parts}}
    (caption,) = Captioner.load("openai:m", endpoint=server.url).caption("photos/010.png")
    assert (caption.text, caption.confidence) == ("I think: 猫。", None)


RAMBLING = f"A cat sits.\n\nIt is {'very ' * 40}old."


@pytest.mark.parametrize(
    ("options", "answer", "caption"),
    [
        ({}, "Here's a description:\n\nA cat.\nIt sits", "A cat.\nIt sits"),
        ({}, RAMBLING, "A cat sits."),
        ({"prompt": "Say all."}, RAMBLING, RAMBLING),
        ({"length": "long"}, RAMBLING, RAMBLING.replace("\n\n", " ")),
        ({"length": "long"}, "**St. Paul** at 9.30. St. Mary. It is. It is. And", "St. Paul at 9.30. St. Mary. It is."),
        ({"length": "long"}, "A flag. It is of the U.S.", "A flag. It is of the U.S."),
        ({"length": "long"}, "एक बिल्ली।\nवह बैठी है।", "एक बिल्ली। वह बैठी है।"),
        ({"length": "long"}, "Hello! एक बिल्ली। वह बैठी है। और", "Hello! एक बिल्ली। वह बैठी है।"),
        ({"length": "long"}, "一只猫。\n\n它坐着。它坐着。还有", "一只猫。它坐着。"),
        ({"length": "long"}, 'A wall. It has the letter "B."', 'A wall. It has the letter "B."'),
        ({"length": "long"}, "Da steht „Halt.“ Das ist *alt.* Und", "Da steht „Halt.“ Das ist *alt.*"),
        ({"length": "long"}, "## Cat\n\nIt has:\n1. **Eyes**\n2. Fur.\n- A nose", "It has: Eyes. Fur. A nose."),
        ({"length": "long"}, "cat, table,\nsoft light", "cat, table, soft light"),
        ({}, "Here a sign reads:\nOpen.", "Here a sign reads:\nOpen."),
        ({}, "Here is a description:", "the model gave an empty caption."),
        ({"length": "long", "max_length": 5}, "A cat. It is old. It sits.", "A cat. It is old."),
        ({"max_length": 2}, "A cat sits.", "the answer's first sentence has over 2 words. Raise --max-length."),
    ],
)
def test_an_answer_is_held_to_its_length_in_whole_sentences(server, options, answer, caption):
    server.answer = lambda request: answer
    (result,) = Captioner.load("openai:m", endpoint=server.url).stream("photos/010.png", **options)
    assert (result.text if isinstance(result, Caption) else str(result).removeprefix("photos/010.png: ")) == caption


def test_tiles_get_their_own_captions_and_no_confidence(cli, server, write_raster):
    values = np.zeros((3, 32, 64), "uint8")
    values[0, :, :32], values[0, :, 32:], values[1] = 50, 200, 1
    write_raster("city.tif", values, corner=(500_000, 4_000_000), crs="EPSG:32611")
    cli("caption", "openai:m", "city.tif", "--endpoint", server.url, "--tile", 32, "--output", "city.geojson")
    tiles = [feature["properties"] for feature in json.loads(Path("city.geojson").read_text())["features"]]
    assert [(tile["left"], tile["caption"]) for tile in tiles] == [(0, "Red 50."), (32, "Red 200.")]
    assert "confidence" not in tiles[0]


def test_mistakes_in_the_command(cli, job, server, monkeypatch):
    assert "--endpoint http" in cli("caption", "openai:m", "photos", fails=True).err
    assert "as openai:NAME" in job(model="gemma3:4b", fails=True)
    assert "as openai:NAME" in job(model="general", fails=True)
    assert "needs the name" in job(model="openai:", fails=True)
    assert "whole address" in job(url=server.url.removeprefix("http://"), fails=True)
    for url in (server.url.replace("//", f"//me:{KEY}@"), f"{server.url}?key={KEY}"):
        assert KEY not in job(url=url, fails=True)
    assert "gives no confidence" in job("--confidence", fails=True)
    assert "use --prepend" in job("--prefix", "ohwx", fails=True)
    assert server.requests == []
    assert "usually ends in /v1" in job(url=server.url.removesuffix("/v1"), fails=True)
    server.answer = lambda request: error(404, "not found")
    assert "Did you mean gemma3:4b?" in job(model="openai:gemma3", fails=True)
    monkeypatch.setenv("MODCAP_API_KEY", f"Bearer {KEY}")
    with pytest.raises(ModcapError, match="the key alone"):
        Captioner.load("openai:m", endpoint=server.url)
    monkeypatch.setitem(sys.modules, "openai", None)
    assert 'pip install ".[openai]"' in job(fails=True)
