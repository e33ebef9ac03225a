import random

import pytest

from shardify.sources.support.zips import zip_entries
from shardify.storage import open_store
from tests.conversion.captured import colmap, within
from tests.conversion.tartan import release, write, zipped
from tests.helpers import convert, digests


def test_zips_on_s3_give_the_same_bytes_as_on_disk(s3, tmp_path):
    zips = release(["Ocean/Data_easy/P000", "Ocean/Data_easy/P001"], ["lcam_front"])
    store = open_store(s3.root)
    for name, members in zips.items():
        store.write(name, zipped(members))

    from_s3 = convert(f"{s3.root}/Ocean", tmp_path / "from_s3")

    assert digests(from_s3) == digests(convert(write(tmp_path / "zips", zips), tmp_path / "local"))


def test_captures_on_s3_give_the_same_bytes_as_on_disk(s3, tmp_path):
    files = within("a", colmap(suffix="txt")) | within("b", colmap()) | {"c.zip": zipped(colmap())}
    store = open_store(s3.root)
    for name, data in files.items():
        store.write(name, data)

    from_s3 = convert(s3.root, tmp_path / "from_s3")

    assert digests(from_s3) == digests(convert(write(tmp_path / "in", files), tmp_path / "local"))


@pytest.mark.parametrize(("in_order", "most_requests"), [(True, 10), (False, 36)])
def test_a_zip_is_fetched_about_once_in_any_order(in_order, most_requests, s3):
    members = {f"{n}.bin": random.Random(n).randbytes(20_000) for n in range(32)}
    store = open_store(s3.root)
    store.write("a.zip", zipped(members))
    (file,) = store.list_files()
    names = list(members) if in_order else random.Random(0).sample(list(members), len(members))
    s3.log.clear()

    entries = zip_entries(store, file)

    assert {name: entries[name].read() for name in names} == members
    assert len(s3.log) <= most_requests
    assert sum(size for _, _, size, _ in s3.log) < 1.3 * file.size
