"""An HTTP proxy on loopback, which counts requests and injects faults. Import the fixtures `s3` and `proxy`.

proxy.spoil(7, "cut")                   # the seventh request from now, once: a driver may hide that by itself
proxy.spoil(7, "cut", persistent=True)  # and each repeat of it, until the driver gives up and our code sees it
proxy.spoil(1, "503", only=lambda request: request.method == "PUT")  # the next PUT
proxy.outage = "drop_before"            # every request, until this is None again
proxy.bytes_per_second = 100_000        # for each body, in both directions
"""

import contextlib
import http.client
import http.server
import socket
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

import fsspec
import pytest

FAULTS = ("drop_before", "drop_after", "cut", "503", "500", "expired")
"""
drop_before: the connection is closed, and the server never gets the request.
drop_after: the server gets it, and the connection is closed in place of the reply.
cut: the connection is closed in the middle of the reply's body, or of its headers if it has no body.
503, 500, expired: the proxy answers as S3 does, with ServiceUnavailable, InternalError or ExpiredToken.
"""
MORE_FAULTS = ("cut_headers", "cut_after_headers", "cut_unsized", "cut_chunked", "skewed", "freeze")
"""
cut_unsized: a reply that states no length ends after its headers, so that it looks complete to HTTP.
cut_chunked: a chunked reply ends in the middle of a chunk.
freeze: nothing is read or answered while the fault lasts, which for a single request is until the proxy closes.
"""
_ERRORS = {
    "503": (503, "ServiceUnavailable"),
    "500": (500, "InternalError"),
    "expired": (400, "ExpiredToken"),
    "skewed": (403, "RequestTimeTooSkewed"),
}
_OWN_HEADERS = ("connection", "content-length", "expect", "transfer-encoding")


class Request(NamedTuple):
    method: str
    target: str
    """The path and the query."""
    range: str | None
    size: int
    """The size of the request's body."""


@dataclass
class _Plan:
    fault: str
    only: object
    countdown: int
    persistent: bool
    tries: int = 0
    request: Request | None = None


class FaultyProxy:
    """Listens on `endpoint`, and passes requests on to `port` of 127.0.0.1."""

    def __init__(self, port):
        self.upstream_port = port
        self.requests = []
        """Each Request that came, in order. A test may clear it."""
        self.spoiled = []
        """Each Request that met a fault."""
        self.outage = None
        self.bytes_per_second = None
        self.botocore_tries, self.s3fs_tries = 2, 5
        self.is_closed = threading.Event()
        self._plans, self._lock = [], threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ENDPOINT_URL_S3": self.endpoint}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def spoil(self, number, fault, persistent=False, only=lambda request: True):
        """Spoils the `number`th request from now that `only` accepts, counting from 1."""
        assert fault in FAULTS + MORE_FAULTS
        with self._lock:
            self._plans.append(_Plan(fault, only, number, persistent))

    def reset(self):
        """Forgets all requests and faults."""
        with self._lock:
            self.requests, self.spoiled, self._plans = [], [], []
            self.outage = self.bytes_per_second = None

    def fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            fault = self.outage
            for plan in self._plans:
                if plan.request is None and plan.only(request):
                    plan.countdown -= 1
                    if plan.countdown == 0:
                        plan.request = request
                        plan.tries = self._driver_tries(plan.fault, request) if plan.persistent else 1
                if plan.request == request and plan.tries and not fault:
                    plan.tries -= 1
                    fault = plan.fault
            if fault:
                self.spoiled.append(request)
            return fault

    def _driver_tries(self, fault, request):
        """Returns how often s3fs, botocore and aiohttp send a request before they let this fault through."""
        if fault in _ERRORS:
            return self.botocore_tries if fault in ("500", "503") else 1
        cuts_the_body = fault.startswith("cut") and fault != "cut_headers" and request.method == "GET"
        if cuts_the_body and (fault == "cut_unsized" or "list-type=" not in request.target):
            return 1
        aiohttp_tries = 1 if cuts_the_body or request.size or request.method == "POST" else 2
        return aiohttp_tries * self.botocore_tries * self.s3fs_tries

    def close(self):
        self.is_closed.set()
        self._server.shutdown()
        self._server.server_close()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # A small buffer, so that a sender feels a throttled or frozen proxy at once.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        with contextlib.suppress(OSError, http.client.HTTPException):  # either side hung up, and so does the proxy
            super().handle()

    def log_message(self, *_):
        pass

    def _serve(self):
        proxy = self.server.proxy
        request = Request(self.command, self.path, self.headers["Range"], int(self.headers.get("Content-Length", 0)))
        fault = proxy.fault_for(request)
        self.close_connection = fault is not None or proxy.is_closed.is_set()
        if fault == "freeze":
            is_outage = proxy.outage == "freeze"
            while not proxy.is_closed.wait(0.02) and (proxy.outage == "freeze" or not is_outage):
                pass
        if fault in ("freeze", "drop_before") or proxy.is_closed.is_set():
            return
        body = self._receive(request.size)
        status, headers, content = self._error(*_ERRORS[fault]) if fault in _ERRORS else self._forward(body)
        if fault != "drop_after":
            self._reply(status, headers, content, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _receive(self, size):
        body = bytearray()
        while len(body) < size:
            if not (piece := self.rfile.read(min(size - len(body), self._pause()))):
                raise ConnectionResetError
            body += piece
        return body

    def _send(self, content):
        rest = memoryview(content)
        while rest:
            rest = rest[self.wfile.write(rest[: self._pause()]) :]

    def _pause(self):
        """Returns how many bytes may pass now."""
        if not (rate := self.server.proxy.bytes_per_second):
            return 1 << 20
        time.sleep(0.02)
        return max(1, rate // 50)

    def _error(self, status, code):
        content = f"<Error><Code>{code}</Code><Message>{code} from the proxy</Message></Error>".encode()
        headers = [("Content-Type", "application/xml"), ("Content-Length", len(content)), ("Connection", "close")]
        return status, headers, b"" if self.command == "HEAD" else content

    def _forward(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.proxy.upstream_port)) as server:
            server.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
            for name, value in self.headers.items():
                if name.lower() != "expect":
                    server.putheader(name, value)
            server.endheaders(body)
            reply = server.getresponse()
            content = reply.read()
        headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in _OWN_HEADERS]
        size = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        return reply.status, [*headers, ("Content-Length", size)], content

    def _reply(self, status, headers, content, fault):
        if content and fault in ("cut_unsized", "cut_chunked"):
            headers = [(name, value) for name, value in headers if name != "Content-Length"]
        if content and fault == "cut_chunked":
            headers.append(("Transfer-Encoding", "chunked"))
            content = b"%x\r\n%s" % (len(content), content)
        lines = [f"HTTP/1.1 {status} {self.responses[status][0]}", *(f"{name}: {value}" for name, value in headers)]
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        if fault is None or fault in _ERRORS:
            self._send(head + content)
        elif fault == "cut_headers" or not content:
            self._send(head[: len(head) // 2])
        elif fault in ("cut", "cut_chunked"):
            self._send(head + content[: len(content) // 2])
        else:
            self._send(head)


@contextlib.contextmanager
def in_use(server, monkeypatch):
    """Sends this process's requests for S3 through `server`, and closes that in the end."""
    with contextlib.closing(server):
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def proxy(s3, monkeypatch):
    """A proxy in front of `s3`, and its `environment` in this process. Other processes need both environments."""
    with in_use(FaultyProxy(s3.port), monkeypatch) as proxy:
        yield proxy


@pytest.fixture
def no_driver_retries(proxy, monkeypatch):
    """s3fs and botocore in this process try once, so that a persistent fault reaches our code seconds sooner."""
    proxy.botocore_tries = proxy.s3fs_tries = 1
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"retries": {"total_max_attempts": 1}}})
