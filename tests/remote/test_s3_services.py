"""AWS as it really answers, and its look-alikes."""

import logging
import pickle

import pytest

from shardify import ShardifyError
from shardify.storage import open_store
from tests.servers import aws

IN_PARTS = bytes(range(256)) * (2**16 + 1)


@pytest.fixture
def on_aws(s3, tunnel, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tunnel.ca_bundle))
    monkeypatch.setenv("SHARDIFY_RETRY_SECONDS", "3")
    tunnel.serve = lambda request: aws.to_bucket(s3.forward, request, s3.bucket)
    return tunnel


def round_trip(url, content=b"bytes"):
    writer = open_store(url)
    with writer.lock("lock"):
        writer.write("a.tar", content)
        writer.write("b.tar", b"")
        writer.delete("b.tar")
    reader = open_store(url)  # which has learnt nothing from the writes
    assert reader.read("a.tar") == content
    assert [file.path for file in reader.list_files()] == ["a.tar"]
    assert reader.recorded_sha256("a.tar")


def message(call):
    with pytest.raises(ShardifyError) as raised:
        call()
    return str(raised.value)


@pytest.mark.parametrize(
    ("bucket", "configured", "elsewhere"),
    [
        ("lab", "eu-south-1", (307, "TemporaryRedirect", False)),
        ("lab", None, (307, "TemporaryRedirect", False)),
        ("lab.data", "us-west-2", (301, "PermanentRedirect", True)),
        ("lab", "us-east-1", (400, "IllegalLocationConstraintException", False)),
    ],
)
def test_bucket_is_reached_in_its_region(s3, on_aws, monkeypatch, bucket, configured, elsewhere):
    on_aws.serve = aws.regional(s3.forward, s3.bucket, "eu-south-1", elsewhere)
    if configured:
        monkeypatch.setenv("AWS_REGION", configured)
    round_trip(f"s3://{bucket}/data")

    regions = {host.removeprefix("lab.") for host in on_aws.hosts}
    assert regions == {f"s3.{r}.amazonaws.com" for r in ("eu-south-1", configured or "us-east-1")}


@pytest.mark.parametrize("region", [None, "x.example/"])
def test_redirect_to_another_host_is_not_followed(on_aws, region):
    headers = {"Location": "https://elsewhere.example/a"}
    more = f"<Region>{region}</Region>" if region else ""
    on_aws.serve = lambda request: (
        aws.refuse(request, 307, "TemporaryRedirect", headers=headers, more=more)
        if request.command == "GET"
        else request.reply(403)
    )
    assert "Redirects are not followed" in message(lambda: open_store("s3://lab").read("a"))
    assert set(on_aws.hosts) == {"lab.s3.us-east-1.amazonaws.com"}


def test_express_bucket_is_used_through_a_session_that_no_log_shows(s3, on_aws, caplog):
    bucket = "lab--apne1-az4--x-s3"
    host = f"{bucket}.s3express-apne1-az4.ap-northeast-1.amazonaws.com"
    on_aws.serve = aws.express(s3.forward, s3.bucket, host)
    with caplog.at_level(logging.DEBUG):
        round_trip(f"s3://{bucket}/data")

    assert "CreateSessionResult" in caplog.text
    for secret in (aws.SESSION_KEY, aws.SESSION_SECRET, aws.SESSION_TOKEN, "dummysession"):
        assert secret not in caplog.text


def test_requester_pays_only_when_told(s3, monkeypatch):
    s3.handle = aws.requester_pays(s3.forward)
    store = open_store(s3.root)
    for call in (store.list_files, lambda: store.read("a.tar")):
        assert "SHARDIFY_REQUESTER_PAYS=1 accepts the charges" in message(call)
    monkeypatch.setenv("SHARDIFY_REQUESTER_PAYS", "maybe")
    assert "Set it to 1" in message(lambda: open_store(s3.root))

    monkeypatch.setenv("SHARDIFY_REQUESTER_PAYS", "1")
    round_trip(s3.root, IN_PARTS)
    sent_to_a_worker = pickle.dumps(open_store(s3.root))
    monkeypatch.delenv("SHARDIFY_REQUESTER_PAYS")
    assert pickle.loads(sent_to_a_worker).read("a.tar") == IN_PARTS


@pytest.mark.parametrize(("kind", "content"), [("gcs", IN_PARTS), ("r2", b"a")], ids=["gcs", "r2"])
def test_look_alike_gets_no_checksum_header_but_a_signed_body(
    s3, on_aws, monkeypatch, kind, content
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://s3.example")
    on_aws.serve, digests = aws.look_alike(on_aws.serve, kind), []
    s3.fault_for = lambda request: (
        digests.append(request.headers["x-amz-content-sha256"])
        if request.command == "PUT"
        else None
    )
    round_trip(s3.root, content)
    assert {len(digest) for digest in digests} == {64}


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_reads_and_writes_trust_the_same_certificates(on_aws, monkeypatch, variable):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    store = open_store("s3://lab/data")
    for call in (lambda: store.read("a"), lambda: store.delete("a")):
        assert "certificate is not trusted" in message(call)

    monkeypatch.setenv(variable, str(on_aws.ca_bundle))
    round_trip("s3://lab/data")


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (403, "RequestTimeTooSkewed", "clock"),
        (403, "QuotaExceeded", "Free some space"),
        (403, "InvalidObjectState", "Restore"),
        (501, "NotImplemented", "the store supports this request"),
        (409, "InvalidBucketState", "the bucket's settings"),
        (503, "SlowDown", "Try again later"),
    ],
)
def test_refusal_gives_the_stores_own_reason_and_no_secret(s3, monkeypatch, status, code, remedy):
    monkeypatch.setenv("SHARDIFY_RETRY_SECONDS", "0")
    s3.handle = lambda request: aws.refuse(
        request,
        status,
        code,
        "Own words, at https://a/b?X-Amz-Security-Token=dummysession",
        more="<AWSAccessKeyId>dummykey</AWSAccessKeyId>",
    )
    store = open_store(s3.root)
    for said in (message(lambda: store.read("a")), message(lambda: store.write("a", b""))):
        assert f"{status}: {code}: Own words" in said and remedy in said
        assert not any(word in said for word in ("dummy", "credentials", "network"))
