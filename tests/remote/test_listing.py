from shardify.storage import open_store


def test_version_follows_the_content(remote):
    store = open_store(remote, writable=True)

    def version_of(content):
        store.write("a.tar", content)
        return next(file.version for file in store.list_files() if file.path == "a.tar")

    first, second, again = map(version_of, [b"one", b"two", b"one"])
    assert first == again != second


def test_local_files_have_no_version(tmp_path):
    (tmp_path / "a").write_bytes(b"one")
    assert [file.version for file in open_store(tmp_path).list_files()] == [None]
