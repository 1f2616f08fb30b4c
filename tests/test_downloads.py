import hashlib
import os
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from zipfile import ZipFile

import pytest

from modcap.data.remote_sensing import UCM
from modcap.downloads import Download, fetch_all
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
        f"from modcap.data.remote_sensing import UCM; UCM.CAPTIONS, UCM.IMAGES = {addresses};"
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
