import logging

import pytest

from shardify.storage import open_store
from shardify.storage.redact import redact

LIBRARIES = "boto3 botocore s3transfer urllib3 httpx httpx2 httpcore httpcore2"


def test_no_librarys_log_level_is_changed(remote):
    store = open_store(remote, writable=True)
    store.write("a.tar", b"a")
    store.flush()
    store.read("a.tar")
    assert {logging.getLogger(name).level for name in LIBRARIES.split()} == {logging.NOTSET}


def test_traceback_in_a_librarys_log_is_redacted_but_other_logs_are_not(hub, caplog):
    open_store("hf://datasets/lab/shards", writable=True)
    error = OSError("https://host/a?Signature=" + "p4ss")
    logging.getLogger("botocore.made.later").warning("Failed", exc_info=error)
    logging.getLogger("trainer").warning("token=%d", 7)

    assert "OSError: https://host/a?" in caplog.text and "p4ss" not in caplog.text
    assert "token=7" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "GET /a?Expires=1&Policy=p4ss&Signature=p4ss HTTP/1.1",
        "{'Authorization': b'AWS4-HMAC-SHA256 Credential=p4ss/s3, Signature=p4ss'}",
        "host:a\nx-amz-security-token:p4ss\n",
        "Signature:\np4ss",
        '{"roleCredentials": {"secretAccessKey": "p4ss", "sessionToken": "p4ss"}}',
        "[(b'X-Xet-Access-Token', b'p4ss'), (b'Set-Cookie', b'a=p4ss')]",
        "<SecretAccessKey>p4ss</SecretAccessKey><Token-0>p4ss</Token-0>",
        "<CanonicalRequestBytes>p4ss</CanonicalRequestBytes>",
        "Authorization: Bearer p4ss",
        "Cannot connect to http://me:p4ss@proxy:3128",
    ],
)
def test_secret_is_hidden(text):
    assert "p4ss" not in redact(text)


def test_plain_words_are_kept():
    text = "ExpiredToken: The provided token has expired. See https://a/b?page=2 or hf://a/b@main"
    assert redact(text) == text
