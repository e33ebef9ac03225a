import io
import shutil
import tarfile

import numpy as np
import pytest
import zstandard

from shardify.sources import SourceError, open_source
from tests.conversion.tartan import extracted, npy, release, write
from tests.helpers import DATA

SYN4D_ARCHIVE = DATA / "syn4d/release/data/syn4d_v1_stride_1/mini_yard.tar.zst"


def tar_zst(name):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return zstandard.compress(file.getvalue())


STRANGERS = {
    "scene/depth/000000.npy": npy(np.ones((2, 2), np.float32)),
    "backup.tar.zst": tar_zst("home/notes.txt"),
    "cut.tar.zst": tar_zst("home/notes.txt")[:20],
    "image_left.zip": {"holiday/000000.png": b""},
    "image_left/000000.png": b"",
    "P000/pose_left.txt": b"0 0 0 0 0 0 1",
}


@pytest.mark.parametrize("path", STRANGERS)
def test_a_file_that_any_dataset_might_have_is_no_release(path, tmp_path):
    with pytest.raises(SourceError, match="holds no release") as raised:
        open_source(write(tmp_path, {path: STRANGERS[path]}))

    assert f"such as {path}," in str(raised.value)
    assert "tartanair: image_left.zip" in str(raised.value)


def test_a_lone_syn4d_archive_is_a_release(tmp_path):
    shutil.copy(SYN4D_ARCHIVE, tmp_path)

    assert open_source(tmp_path).name == "syn4d"


def test_several_releases_are_each_named_with_the_file_that_showed_them(tmp_path):
    write(tmp_path, extracted(release(["ocean/Easy/P000"], ["left"])))
    shutil.copy(SYN4D_ARCHIVE, tmp_path)

    with pytest.raises(SourceError, match="several releases") as raised:
        open_source(tmp_path)

    assert "syn4d, by mini_yard.tar.zst" in str(raised.value)
    assert "tartanair, by ocean/Easy/P000/image_left/000000_left.png" in str(raised.value)
    assert open_source(tmp_path, "tartanair").name == "tartanair"
