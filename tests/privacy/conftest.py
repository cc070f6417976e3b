"""A web server on loopback, and a guard that keeps this process from reaching any other host."""

import http.server
import io
import os
import re
import socket
import threading

import numpy as np
import pytest


class TokenServer(http.server.ThreadingHTTPServer):
    """It serves one token file under every name that ends in .npy, as a web server and as S3 would."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        np.save(file := io.BytesIO(), np.arange(2000, dtype="uint16").reshape(100, 20) % 60)
        self.content, self.host, self.requests = file.getvalue(), f"127.0.0.1:{self.server_port}", []


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        if not self.path.partition("?")[0].endswith(".npy"):
            return self.send_error(404)
        content = self.server.content
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(content) - 1}")))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(part := content[first : last + 1]))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(part)

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(403)

    do_HEAD, do_POST, do_DELETE = do_GET, do_PUT, do_PUT

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """An odd password can change which host a URL names. So any other host is refused, and fails the test."""
    strangers = []

    def only_loopback(real, host_of):
        def guarded(*arguments, **options):
            if (host := host_of(*arguments, **options)) not in ("127.0.0.1", "::1", "localhost", None):
                strangers.append(host)
                raise PermissionError("this test reaches only loopback")
            return real(*arguments, **options)

        return guarded

    def host_of_socket(sock, address):
        return None if sock.family == socket.AF_UNIX else address[0]

    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        monkeypatch.setattr(socket, name, only_loopback(getattr(socket, name), lambda host, *_, **__: host))
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, only_loopback(getattr(socket.socket, name), host_of_socket))
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with TokenServer() as server:
        for name in ("AWS_ENDPOINT_URL", "HF_ENDPOINT", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, f"http://{server.host}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("WANDB_MODE", "disabled")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    assert not strangers
