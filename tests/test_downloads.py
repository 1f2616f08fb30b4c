import errno
import hashlib
import os
import random
import socket
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace
from zipfile import ZipFile

import pytest

from modcap.data.datasets.remote_sensing import UCM
from modcap.downloads.resources import Download, fetch_all, local_file
from modcap.errors import DataError


@pytest.fixture
def serve(tmp_path):
    """Gives the address and checksum of a file in ``tmp_path``."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()

        def locate(name):
            content = (tmp_path / name).read_bytes() if (tmp_path / name).exists() else b""
            return f"http://127.0.0.1:{server.server_port}/{name}", f"md5:{hashlib.md5(content).hexdigest()}"

        yield locate
        server.shutdown()


def test_download_fetches_and_unpacks_ucm(tmp_path, serve, cli, monkeypatch):
    entry = '{"filename": "%d.tif", "split": "%s", "sentences": [{"raw": "a farm"}]}'
    (tmp_path / "c.json").write_text(f'{{"images": [{entry % (1, "train")}, {entry % (2, "val")}]}}')
    with ZipFile(tmp_path / "i.zip", "w") as archive:
        for name in ("UCMerced_LandUse/Images/agricultural/agricultural0" + n + ".tif" for n in "01"):
            archive.writestr(name, "")
        archive.writestr("../../escaped", "")
    monkeypatch.setattr(UCM, "CAPTIONS", serve("c.json"))
    monkeypatch.setattr(UCM, "IMAGES", serve("i.zip"))
    monkeypatch.setenv("MODCAP_DATA", str(tmp_path / "data"))
    assert "1 train, 1 val" in cli("download", "ucm").out
    assert not list(tmp_path.rglob("escaped"))


def test_a_tar_archive_cannot_write_outside_its_folder(tmp_path, serve):
    for name, member in (("good.tgz", "images/a"), ("bad.tgz", "../../../escaped")):
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            archive.addfile(tarfile.TarInfo(member))
    fetch_all([Download(serve("good.tgz")[0], tmp_path / "data" / "good", unpack=True)])
    assert (tmp_path / "data" / "good" / "a").is_file()
    with pytest.raises(DataError, match="outside the destination"):
        fetch_all([Download(serve("bad.tgz")[0], tmp_path / "data" / "bad", unpack=True)])
    assert not list(tmp_path.rglob("escaped"))


def test_a_checksum_can_be_gits_name_for_the_file(tmp_path, serve):
    (tmp_path / "a").write_bytes(b"hello\n")
    download = Download(serve("a")[0], tmp_path / "b", "git:ce013625030ba8dba906f756967f9e9ca394464a")
    assert download.fetch().read_text() == "hello\n"


def test_a_wrong_checksum_leaves_no_file(tmp_path, serve):
    (tmp_path / "a").write_text("changed")
    with pytest.raises(DataError, match="does not have the checksum"):
        fetch_all([Download(serve("a")[0], tmp_path / "data" / "a", "md5:" + "0" * 32)])
    assert not list((tmp_path / "data").glob("[!.]*"))


def test_offline_one_message_lists_every_missing_file(tmp_path, serve):
    addresses = serve("captions.json"), serve("images.zip")
    script = (
        f"from modcap.data.datasets.remote_sensing import UCM; UCM.CAPTIONS, UCM.IMAGES = {addresses};"
        "from modcap.cli import main; main(['train', 'pcsftr/ucm'])"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "MODCAP_DATA": str(tmp_path / "data")}
    ran = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | offline, cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 1
    assert "Traceback" not in ran.stderr
    for part in (addresses[0][0], addresses[1][0], "ucm/dataset.json", "timm/resnet18.a1_in1k", "demo/pcsftr"):
        assert part in ran.stderr.partition("error:")[2]
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def flaky(monkeypatch):
    """A server that takes ranges. Each of its ``faults`` spoils one answer: a status, or ``"drop"`` after 100 kB."""
    monkeypatch.setattr("modcap.downloads.transfer.PAUSES", (0, 0))
    state = SimpleNamespace(content=random.Random(0).randbytes(600_000), tag='"1"', ranges=True, faults=[], starts=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = state.faults.pop(0) if state.faults else None
            if isinstance(fault, int):
                return self.send_error(fault)
            resumes = state.ranges and "Range" in self.headers and self.headers.get("If-Range", state.tag) == state.tag
            start = int(self.headers["Range"][6:-1]) if resumes else 0
            state.starts.append(start)
            self.send_response(206 if resumes else 200)
            self.send_header("ETag", state.tag)
            self.send_header("Content-Length", len(state.content) - start)
            self.end_headers()
            self.wfile.write(state.content[start : start + 100_000 if fault else None])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        state.address = f"http://127.0.0.1:{server.server_port}/a"
        yield state
        server.shutdown()


def test_a_download_goes_on_after_each_dropped_connection(tmp_path, flaky):
    flaky.faults = [503, "drop", "drop", 429, "drop", "drop"]
    assert Download(flaky.address, tmp_path / "a").fetch().read_bytes() == flaky.content
    assert flaky.starts == sorted(set(flaky.starts))
    assert not list(tmp_path.glob(".partial*"))


@pytest.mark.parametrize("change", [{}, {"tag": '"2"', "content": b"new" * 99_999}, {"ranges": False}])
def test_the_next_run_resumes_only_the_same_file(tmp_path, flaky, change):
    flaky.faults = ["drop", 503, 503]
    with pytest.raises(DataError, match="answered 503"):
        fetch_all([Download(flaky.address, tmp_path / "a")])
    vars(flaky).update(change)
    assert Download(flaky.address, tmp_path / "a").fetch().read_bytes() == flaky.content
    assert (flaky.starts[-1] == 0) == bool(change)


def test_a_file_that_is_not_there_is_asked_for_once(tmp_path, flaky):
    flaky.faults = [404]
    with pytest.raises(DataError, match="answered 404"):
        fetch_all([Download(flaky.address, tmp_path / "a")])


def test_a_full_disk_is_named_as_that(tmp_path, flaky, monkeypatch):
    def append(response, file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flaky.content = b"a"
    monkeypatch.setattr("modcap.downloads.transfer._append", append)
    with pytest.raises(DataError, match=r"The disk is full\. Make room, or point MODCAP_DATA at"):
        fetch_all([Download(flaky.address, tmp_path / "a")])


def test_no_connection_is_named_as_that(tmp_path, monkeypatch):
    monkeypatch.setattr("modcap.downloads.transfer.PAUSES", ())
    with socket.socket() as deaf:  # It holds a port, and does not listen on it.
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(DataError, match=r"no connection to the server\. Check the network"):
            fetch_all([Download(f"http://127.0.0.1:{deaf.getsockname()[1]}/a", tmp_path / "a")])


def test_a_mistyped_path_gets_no_advice_about_downloads(tmp_path):
    with pytest.raises(DataError) as failure:
        fetch_all([local_file(tmp_path / "weights.pth")])
    assert str(failure.value).endswith("weights.pth\n  It does not exist. Correct the path.")


def test_downloads_get_the_permissions_of_any_new_file(tmp_path, serve):
    private = tarfile.TarInfo("a")
    private.mode = 0o600
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(private)
    file = Download(serve("a.tar")[0], tmp_path / "data" / "file").fetch()
    folder = Download(serve("a.tar")[0], tmp_path / "data" / "folder", unpack=True).fetch()
    assert file.stat().st_mode == (folder / "a").stat().st_mode == (tmp_path / "a.tar").stat().st_mode
    assert folder.stat().st_mode == folder.parent.stat().st_mode
