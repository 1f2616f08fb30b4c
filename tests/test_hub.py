"""Models on the Hugging Face Hub, against a stand-in for it on this machine."""

import errno
import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file

import modcap
from modcap import Captioner
from modcap.downloads.hub import Commit, commits_in_use, hub_cache, pinned_commits
from modcap.downloads.resources import HubFile, fetch_all
from modcap.engine.tasks.caption import CaptionTask
from modcap.errors import DataError
from modcap.inference.backends.loading import load_model
from modcap.models.folder import ModelFolder

MODEL = "someone/tiny"


class Hub(ThreadingHTTPServer):
    """It has the ``commits`` of one model. A ``fault`` is a status and an error code, ``"drop"`` or ``"hang"``."""

    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.monkeypatch, self.commits, self.asked, self.fault = monkeypatch, {}, [], None
        self.closing = threading.Event()

    def push(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files
        return self.main

    def push_folder(self, folder):
        return self.push({file.name: file.read_bytes() for file in folder.iterdir()})

    def new_process(self):
        self.monkeypatch.setattr("modcap.downloads.hub._RESOLVED", {})
        self.asked.clear()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.asked.append(self.path)
        if hub.fault == "hang":
            hub.closing.wait()
        if hub.fault in ("drop", "hang"):
            return
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.main if revision == "main" else revision
        if hub.fault:
            self.answer(hub.fault[0], {"X-Error-Code": hub.fault[1]})
        elif commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif (content := hub.commits[commit].get(name)) is None:
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_GET = do_HEAD

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(monkeypatch) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.push(version(b"first"))
        yield server
        server.closing.set()
        server.shutdown()


def version(mark):
    return {name: mark + name.encode() for name in ("config.json", "model.safetensors")}


def fetched(*names):
    """Gives the version that each file has."""
    return [HubFile(MODEL, name).fetch().read_bytes().removesuffix(name.encode()) for name in names or version(b"")]


def test_a_process_keeps_to_one_commit_and_the_next_sees_a_newer_one(hub):
    assert fetched("config.json") == [b"first"]
    hub.push(version(b"second"))
    assert fetched() == [b"first", b"first"]
    assert sum("/main/" in path for path in hub.asked) == 1
    hub.new_process()
    assert fetched() == [b"second", b"second"]


def test_files_that_another_program_cached_are_not_mixed_with_newer_ones(hub):
    hf_hub_download(MODEL, "config.json")
    hub.push(version(b"second"))
    assert fetched() == [b"second", b"second"]


@pytest.mark.parametrize("fault", ["drop", "hang", (503, ""), (401, "GatedRepo")])
def test_without_the_hub_the_cached_commit_is_used_after_one_try(hub, monkeypatch, fault):
    monkeypatch.setattr("modcap.downloads.hub.TIMEOUT", 0.05)
    fetched()
    hub.new_process()
    hub.fault = fault
    assert fetched() == [b"first", b"first"]
    assert not HubFile(MODEL, "README.md").exists()
    assert len(hub.asked) <= 1


def test_offline_the_newest_commit_whose_weights_arrived_is_used(hub, monkeypatch):
    fetched()
    for mark, names in ((b"second", ()), (b"third", ["config.json"])):
        hub.push(version(mark))
        hub.new_process()
        fetched(*names)
    hub.new_process()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched() == [b"second", b"second"]
    assert hub.asked == []
    with pytest.raises(DataError, match="not in the cache, and HF_HUB_OFFLINE forbids"):
        fetched("tokenizer.json")


@pytest.mark.parametrize("recorded", [True, False])
def test_pinned_commits_outlast_a_newer_one(hub, tmp_path, recorded):
    """Pins that do not name a model keep it as it is cached."""
    fetched()
    commits = commits_in_use() if recorded else {}
    if recorded:
        shutil.rmtree(tmp_path / "hub")
    hub.push(version(b"second"))
    hub.new_process()
    with pinned_commits(commits):
        assert fetched() == [b"first", b"first"]


@pytest.mark.parametrize(
    ("file", "fault", "message"),
    [
        (HubFile(MODEL), "drop", r"no connection to the server\. Check the network"),
        (HubFile(MODEL), (401, "GatedRepo"), "is gated.* Accept its terms at .*someone/tiny.* `hf auth login`"),
        (HubFile(MODEL), (401, "RepoNotFound"), r"no model someone/tiny, or it is private\. Check the name"),
        (HubFile(MODEL), (403, ""), "refuses access to someone/tiny"),
        (HubFile(MODEL), (503, ""), r"answered 503\. Try again later"),
        (HubFile(MODEL, "tokenizer.json"), None, "has no such file"),
        (HubFile(MODEL, revision="v2"), None, 'no branch, tag or commit "v2"'),
        (HubFile("/no/such/folder"), None, "is no folder, and no name of a model"),
    ],
)
def test_each_failure_has_its_own_reason_and_cure(hub, file, fault, message):
    hub.fault = fault
    with pytest.raises(DataError, match=message) as failure:
        fetch_all([file])
    assert "MODCAP_DATA" not in str(failure.value)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, ""), RuntimeError(f"I/O: {os.strerror(errno.ENOSPC)}")])
def test_a_full_disk_is_named_as_that(hub, monkeypatch, error):
    def write(*arguments, **options):
        raise error

    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    with pytest.raises(DataError, match=r"The disk is full\. Make room, or point HF_HOME"):
        fetch_all([HubFile(MODEL)])


def test_a_vision_language_model_opens_after_transformers_cached_an_earlier_commit(hub, published, scenes):
    hub.push_folder(published("idefics3"))
    hf_hub_download(MODEL, "config.json")
    hub.push_folder(published("idefics3"))
    said = Captioner.load(f"hf:{MODEL}", device="cpu").caption(scenes.test[0].image, max_length=8)
    hub.new_process()
    hub.fault = "drop"
    assert Captioner.load(f"hf:{MODEL}", device="cpu").caption(scenes.test[0].image, max_length=8) == said
    assert len(hub.asked) == 1


def test_an_uploaded_model_folder_follows_its_branch(hub, trained):
    for _ in range(2):
        commit = hub.push_folder(trained / "model")
        hub.new_process()
        assert load_model(f"hf:{MODEL}", "cpu", "fp32").source.name == commit


def test_a_resumed_run_keeps_the_commits_that_it_began_with(tiny, tmp_path, monkeypatch):
    in_use = []

    def interrupting(task):
        in_use.append(commits_in_use())
        raise KeyboardInterrupt

    monkeypatch.setattr("modcap.engine.tasks.caption.CaptionerTask.after_training", interrupting)
    for newest in ("a" * 40, "b" * 40):
        monkeypatch.setattr("modcap.downloads.hub._RESOLVED", {(hub_cache(), "org/name@main"): Commit(newest)})
        with pytest.raises(KeyboardInterrupt):
            modcap.train(tiny, work_dir=tmp_path, resume=True, options={"train_cfg.max_epochs": 1})
    assert in_use == [{"org/name@main": "a" * 40}] * 2


@pytest.mark.parametrize("recorded", [True, False])
def test_a_resumed_run_keeps_its_frozen_weights_when_the_hub_has_newer_ones(
    hub, published, tmp_path, monkeypatch, recorded
):
    """The first release recorded no commits, so its runs keep what the cache has."""
    pytest.importorskip("peft")
    folder = shutil.copytree(published("idefics3"), tmp_path / "weights")
    first, run = hub.push_folder(folder), tmp_path / "run"
    options = {"weights": MODEL, "dataset": {"type": "GeneratedScenes", "num_images": 20, "size": 32}}
    options |= {"metrics": ["CIDEr"], "train_cfg.max_epochs": 1, "search.max_length": 4}

    def interrupt(task):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CaptionTask, "after_training", interrupt)
        modcap.train("vlm/custom", options=options, work_dir=run, device="cpu")
    weights = load_file(folder / "model.safetensors")
    save_file({name: 2 * value for name, value in weights.items()}, tmp_path / "newer")
    hub.push(hub.commits[first] | {"model.safetensors": (tmp_path / "newer").read_bytes()})
    if recorded:
        hub.new_process()
        fetched()  # Another command has moved the cache on.
    else:
        record = json.loads((run / "run.json").read_text())
        del record["commits"]
        (run / "run.json").write_text(json.dumps(record))
    hub.new_process()
    model = ModelFolder(modcap.train("vlm/custom", options=options, work_dir=run, device="cpu", resume=True).model)
    assert model.commits() == {MODEL: first}
    assert model.model().decoder.classifier.weight.equal(weights["lm_head.weight"])
