"""A loopback HTTP server on a thread."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def dispatch(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            self.body = b""
            while size := int(self.rfile.readline(), 16):
                self.body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
            del self.headers["Transfer-Encoding"]
        else:
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.handle(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = dispatch

    def reply(self, status, body=b"", headers=(), length=None):
        self.send_response_only(status)
        for name, value in {
            "Content-Length": len(body) if length is None else length,
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def __init__(self, handle):
        super().__init__(("127.0.0.1", 0), Handler)
        self.handle, self.url = handle, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # clients hang up on purpose

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
