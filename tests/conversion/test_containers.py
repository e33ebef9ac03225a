"""Records and tar headers are filled in from blanks, and must be what the libraries write."""

import io
import tarfile
import zipfile

import numpy as np
import pytest

from shardify.codecs.npz import encode_record
from shardify.format.tar import member_header


@pytest.mark.parametrize(
    "record",
    [
        {},
        {"K": np.arange(9.0).reshape(3, 3), "file": "é/1.jpg", "höhe": 3, "none": np.zeros((0, 2))},
        {"swapped": np.arange(3, dtype=">i2"), "flag": True, "empty": ""},
        {"turned": np.arange(6).reshape(2, 3).T, "large": np.arange(9999)},
    ],
)
def test_a_record_is_what_zipfile_writes(record):
    expected = io.BytesIO()
    with zipfile.ZipFile(expected, "w") as archive:
        for name, value in record.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.save(member, value)

    assert encode_record(record) == expected.getvalue()


@pytest.mark.parametrize("name", ["a/000001.jpg", "~" * 100, "x" * 101, "é.npz"])
@pytest.mark.parametrize("size", [0, 629_145, 8**11 - 1, 8**11])
def test_a_header_is_what_tarfile_writes(name, size):
    member = tarfile.TarInfo(name)
    member.size = size

    assert member_header(name, size) == member.tobuf(tarfile.PAX_FORMAT, "utf-8")
