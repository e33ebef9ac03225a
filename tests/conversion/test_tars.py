import gzip
import io
import tarfile
import tracemalloc

import pytest
import zstandard

from shardify import ShardifyError
from shardify.manage.verify import verify
from shardify.sources.support.tars import tar_members
from tests.conversion.made_up import outcome
from tests.helpers import DATA, copy_of

KINDS = [tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK]


def header(name, kind=tarfile.REGTYPE, size=0, linkname=""):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.linkname = kind, size, linkname
    return member


def huge(kind):
    return header("x", kind, 2**32).tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_those_that_tarfile_finds(form):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form, pax_headers={"comment": "a"}) as archive:
        archive.addfile(header("folder", tarfile.DIRTYPE))
        archive.addfile(header("link", tarfile.SYMTYPE, linkname="long " * 50))
        for size, name in enumerate(["a", "très = long\n" * 40, "b" * 100, "./c"]):
            archive.addfile(header(name, size=256 * size), io.BytesIO(bytes(256 * size)))
    with tarfile.open(fileobj=io.BytesIO(out.getvalue())) as archive:
        expected = [(m.name, m.offset_data, m.size, m.isreg()) for m in archive if not m.isdir()]

    assert list(tar_members(io.BytesIO(out.getvalue()))) == expected


def test_endless_headers_take_no_memory():
    stream = io.BytesIO(header("long" * 1000).tobuf(tarfile.PAX_FORMAT)[:-512] * 2000)
    tracemalloc.start()
    with pytest.raises(tarfile.TarError, match="no end marker"):
        list(tar_members(stream))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize("kind", KINDS)
def test_huge_header_in_a_source(tmp_path, kind):
    release = copy_of(DATA / "influx-synth/release/nature", tmp_path)
    (release / "nature_000000/Image.tar.gz").write_bytes(gzip.compress(huge(kind)))
    with pytest.raises(ShardifyError, match=r"Image\.tar\.gz .*header claims 4,294,967,296 bytes"):
        outcome(release, tmp_path / "out")


def test_huge_header_in_a_shard_or_among_meshes(numbered, tmp_path):
    shard = next(copy_of(numbered, tmp_path, "shards").rglob("*.tar"))
    shard.write_bytes(huge(tarfile.XHDTYPE) + shard.read_bytes()[512:])
    assert "header claims" in str(verify(tmp_path / "shards", progress=False))

    release = copy_of(DATA / "syn4d/release", tmp_path)
    for path in release.rglob("b2_clothing*.tar"):
        path.write_bytes(huge(tarfile.GNUTYPE_LONGNAME))
    with pytest.raises(ShardifyError, match=r"b2_clothing.*header claims"):
        outcome(release, tmp_path / "out", scenes="*/seq_000000_0")


def test_link_spoils_only_the_scene_that_needs_it(tmp_path):
    path = copy_of(DATA / "syn4d/release", tmp_path) / "data/syn4d_v1_stride_1/mini_yard.tar.zst"
    with zstandard.open(path) as stream:
        whole = stream.read()
    links = (
        header(f"mini_yard/{name}", tarfile.SYMTYPE, linkname="elsewhere").tobuf()
        for name in ("latest", "png/seq_000001_0/seq_000001_0_0000.png")
    )
    path.write_bytes(zstandard.compress(b"".join(links) + whole))
    manifest = outcome(path.parent, tmp_path / "out", fields="rgb", skip_bad=True).manifest

    assert list(manifest.skipped) == ["mini_yard/seq_000001_0"]
    assert "is a link" in manifest.skipped["mini_yard/seq_000001_0"]
