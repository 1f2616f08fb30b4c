import numpy as np
import pytest

from modcap.data.names import NameIndex
from modcap.errors import DataError
from modcap.models.backbones.precomputed import RegionFiles


@pytest.mark.parametrize(
    ("name", "files", "meant"),
    [
        ("1.png", "1.png a/1.png", "1.png"),
        ("1.png", "a/1.png b/1.png", "a/1.png b/1.png"),
        ("cat/1", "x/cat/1.png x/dog/1.png", "x/cat/1.png"),
        ("C:\\p\\X\\cat\\1.PNG", "1.png cat/1.png x/cat/1.png y/cat/1.png", "x/cat/1.png"),
        ("./a/../b/1.png", "a/1.png b/1.png", "b/1.png"),
        ("p/A.png", "a.png A.png", "A.png"),
        ("2023/3.png", "2024/3.png", ""),
        ("2023/3.png", "3.png", "3.png"),
        ("p/2023/3.png", "3.png 2023/1.png", ""),
        ("x/cat/1.png", "y/cat/1.png", ""),
        ("/data/upload/3/1a2b3c4d-my_roof.png", "x/my_(roof).png", "x/my_(roof).png"),
        ("my roof.png", "my_roof.png", ""),
        ("", "1.png", ""),
    ],
)
@pytest.mark.parametrize("loose", [False, True])
def test_a_name_means_the_file_whose_path_ends_as_it_does(name, files, meant, loose):
    assert list(NameIndex((file, file) for file in files.split()).find(name, loose)) == meant.split()


@pytest.mark.parametrize("name", ["7", "0007.jpg", "val/7.png", "COCO_val2014_000000000007.tif"])
def test_a_number_or_another_extension_fits_only_loosely(name):
    index = NameIndex([("val/COCO_val2014_000000000007.jpg", "ours")])
    assert (list(index.find(name)), index.find(name, loose=True)) == ([], ["ours"])


def test_many_namesakes_are_each_found():
    index = NameIndex((f"{number}/cat/image.png", number) for number in range(5000))
    assert all(index.find(f"/photos/{number}/cat/image.png") == [number] for number in range(5000))


def test_regions_are_found_by_their_images_folder(tmp_path):
    for year in (2023, 2024):
        (tmp_path / str(year)).mkdir()
        np.savez(tmp_path / f"{year}/3.png.npz", features=[[year]])
    regions = RegionFiles(tmp_path, dim=1)
    assert [regions[tmp_path / f"photos/{year}/3.png"].features.item() for year in (2023, 2024)] == [2023, 2024]
    with pytest.raises(DataError, match="no regions for"):
        regions[tmp_path / "photos/2025/3.png"]


def test_two_pictures_of_one_name_do_not_share_regions(tmp_path):
    np.savez(tmp_path / "3.npz", features=[[1]])
    for folder, content in {"a": "boat", "copy": "boat", "b": "roof"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "3.png").write_text(content)
    regions = RegionFiles(tmp_path, dim=1)
    assert [regions[tmp_path / folder / "3.png"].features.item() for folder in ("a", "copy")] == [1, 1]
    with pytest.raises(DataError, match="could belong to"):
        regions[tmp_path / "b/3.png"]
