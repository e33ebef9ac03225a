"""A stand-in for Xet's storage, which rebuilds each uploaded file from its chunks."""

import hashlib
import io
import json
import struct
import time

from tests.servers.base import Server

TOKEN = "dummyxetgrant"
RECORD = 48
HAS_VERIFICATION, HAS_METADATA = 1 << 31, 1 << 30


class Xet(Server):
    def __init__(self, blobs):
        super().__init__(self.route)
        self.blobs, self.xorbs, self.files = blobs, {}, 0
        self.logins = set()
        self.refusal = None
        """A status for every upload."""

    def grant(self):
        """The body and the headers of the Hub's answer to a request for a token."""
        expiry = int(time.time() + 3600)
        return {"casUrl": self.url, "accessToken": TOKEN, "exp": expiry}, {
            "X-Xet-Cas-Url": self.url,
            "X-Xet-Access-Token": TOKEN,
            "X-Xet-Token-Expiration": expiry,
        }

    def route(self, request):
        self.logins.add(request.headers["Authorization"])
        if request.command == "POST" and self.refusal:
            return request.reply(self.refusal)
        if request.path.startswith("/v1/xorbs/"):
            self.xorbs[request.path.rpartition("/")[2]] = list(chunks_of(request.body))
            return request.reply(200, json.dumps({"was_inserted": True}).encode())
        if request.path in ("/shards", "/v1/shards"):
            for data in self.files_of(request.body):
                self.blobs[hashlib.sha256(data).hexdigest()] = data
                self.files += 1
            return request.reply(200, json.dumps({"result": 1}).encode())
        return request.reply(404)  # no chunk is known from earlier uploads

    def files_of(self, shard):
        stream = io.BytesIO(shard[RECORD:])
        while (header := stream.read(RECORD))[:32] != b"\xff" * 32:
            flags, terms = struct.unpack_from("<II", header, 32)
            chunks = []
            for _ in range(terms):
                *words, first, end = struct.unpack("<4Q8xII", stream.read(RECORD))
                chunks += self.xorbs["".join(f"{word:016x}" for word in words)][first:end]
            stream.read(
                RECORD * (terms * bool(flags & HAS_VERIFICATION) + bool(flags & HAS_METADATA))
            )
            yield b"".join(chunks)


def chunks_of(xorb):
    stream = io.BytesIO(xorb)
    while (header := stream.read(8)) and header[0] == 0:  # a footer may follow
        data = stream.read(int.from_bytes(header[1:4], "little"))
        scheme, size = header[4], int.from_bytes(header[5:], "little")
        if scheme:
            import pyarrow

            data = pyarrow.decompress(data, size, "lz4", asbytes=True)
        yield ungrouped(data) if scheme == 2 else data


def ungrouped(data):
    """The bytes were sorted by their position modulo 4."""
    out, stream = bytearray(len(data)), io.BytesIO(data)
    for lane in range(4):
        out[lane::4] = stream.read(len(out[lane::4]))
    return bytes(out)
