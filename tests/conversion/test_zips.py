import io
import random
import stat
import zipfile

import pytest

from shardify.common.limits import MAX_MEMBER_BYTES
from shardify.sources import BadSceneError
from shardify.sources.support.zips import zip_entries
from shardify.storage import open_store
from tests.conversion.tartan import zipped

MEMBERS = {f"a/{n}.bin": random.Random(n).randbytes(40) * n for n in range(4)}


@pytest.fixture
def entries_of(tmp_path):
    def entries(data):
        (tmp_path / "a.zip").write_bytes(data)
        store = open_store(tmp_path)
        return zip_entries(store, *store.list_files())

    return entries


def test_damage_anywhere_is_refused_or_harmless(entries_of):
    whole = zipped(MEMBERS)
    flipped = [
        whole[:n] + bytes([whole[n] ^ bit]) + whole[n + 1 :]
        for n in range(len(whole))
        for bit in (0x01, 0x80)
    ]
    refused = 0
    for data in [*flipped, *(whole[:n] for n in range(0, len(whole), 7))]:
        try:
            found = {name: entry.read() for name, entry in entries_of(data).items()}
        except BadSceneError:
            refused += 1
        else:
            assert found.items() <= MEMBERS.items()
    assert refused > len(whole)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "message"),
    [("../x", "points outside"), ("/x", "points outside"), ("./a/1.bin", "is there twice")],
)
def test_a_name_that_is_no_new_place_in_the_zip_is_refused(name, message, entries_of):
    with pytest.raises(BadSceneError, match=message):
        entries_of(zipped(MEMBERS | {name: b""}))


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("external_attr", stat.S_IFLNK << 16, "is a link"),
        ("flag_bits", 1, "is encrypted"),
        ("compress_type", zipfile.ZIP_BZIP2, "another method"),
        ("file_size", MAX_MEMBER_BYTES + 1, "the limit is"),
    ],
)
def test_a_member_that_cannot_be_read_spoils_no_other(attribute, value, message, entries_of):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("odd", b"1")
        archive.writestr("plain", b"2")
        setattr(archive.getinfo("odd"), attribute, value)

    entries = entries_of(file.getvalue())

    with pytest.raises(BadSceneError, match=f"a.zip: odd .*{message}"):
        entries["odd"].read()
    assert entries["plain"].read() == b"2"
