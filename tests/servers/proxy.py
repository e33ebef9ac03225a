"""A proxy that spoils answers."""

import socket
import struct
import time
from http.client import HTTPConnection

from tests.servers.base import Server

FAULTS = ("cut", "stall", "trickle", "reset", "503", "ignored range", "flipped byte")


class Proxy(Server):
    def __init__(self, upstream):
        super().__init__(self.forward)
        self.upstream = upstream.removeprefix("http://")
        self.fault_for = lambda request: None
        self.log = []
        """(method, path, bytes, fault)"""

    def forward(self, request):
        fault = self.fault_for(request)
        headers = {
            k: v
            for k, v in request.headers.items()
            if (k, fault) != ("Range", "ignored range") and k != "Expect"
        }
        connection = HTTPConnection(self.upstream)
        connection.request(request.command, request.path, request.body, headers)
        answer = connection.getresponse()
        body, headers = (
            answer.read(),
            {
                k: v
                for k, v in answer.getheaders()
                if k.lower() not in ("connection", "transfer-encoding")
            },
        )
        connection.close()
        self.log.append((request.command, request.path.partition("?")[0], len(body), fault))

        if fault == "503":
            request.reply(503)
        elif fault == "403":
            request.reply(403, f"<Code>AccessDenied</Code><Url>{request.path}</Url>".encode())
        elif fault == "flipped byte":
            middle = len(body) // 2
            request.reply(
                answer.status,
                body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :],
                headers,
            )
        elif fault == "reset":
            request.connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            request.close_connection = True
        elif fault in ("cut", "stall", "trickle"):
            request.reply(answer.status, body[: len(body) // 2], headers)
            for _ in range(0 if fault == "cut" else 300):
                time.sleep(0.1)
                request.wfile.write(b"." * (fault == "trickle"))
            request.close_connection = True
        else:
            request.reply(answer.status, body, headers)
