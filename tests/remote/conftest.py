import socket
import subprocess
import sys
import time
import urllib.request
import uuid

import pytest

from shardify.manage.copy import copy
from tests.helpers import free_port
from tests.servers.hub import TOKEN, Hub
from tests.servers.proxy import Proxy
from tests.servers.tunnel import Tunnel


@pytest.fixture(scope="session")
def moto():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        for _ in range(600):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}").close()
                break
            except OSError:
                time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.fixture
def s3(moto, monkeypatch):
    """A proxy in front of a new bucket, whose address is its `root`."""
    bucket = uuid.uuid4().hex
    urllib.request.urlopen(urllib.request.Request(f"{moto}/{bucket}", method="PUT")).close()
    with Proxy(moto) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummykey")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummysecret")
        monkeypatch.setenv("AWS_SESSION_TOKEN", "dummysession")
        proxy.bucket, proxy.root = bucket, f"s3://{bucket}/some data"
        yield proxy


@pytest.fixture
def on_s3(s3, numbered):
    copy(numbered, s3.root, progress=False)
    s3.log.clear()
    return s3.root


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture(params=["s3", "hub"])
def remote(request):
    """The address of an empty place on each service."""
    server = request.getfixturevalue(request.param)
    return server.root if request.param == "s3" else "hf://datasets/lab/shards"


@pytest.fixture
def tunnel(monkeypatch, tmp_path_factory):
    """Takes every HTTPS request. A client that went round it would find no host."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(f"{host} is not on this machine")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with Tunnel(tmp_path_factory.mktemp("certificates")) as server:
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        monkeypatch.setenv("https_proxy", server.url)
        yield server
