import os

import pytest

from modcap.errors import DataError
from modcap.utils.files import content_digest, read_json


def test_deeply_nested_json_is_named(tmp_path):
    (tmp_path / "a.json").write_text("[" * 200_000)
    with pytest.raises(DataError, match=r"a\.json is JSON that is nested too deeply"):
        read_json(tmp_path / "a.json")


def test_a_digest_follows_two_files_of_one_size_and_time_that_swap_names(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    for file in (a, b):
        file.write_text(file.name)
        os.utime(file, (0, 0))
    before = content_digest(b)
    content_digest(a)
    b.replace(a)
    assert content_digest(a) == before
