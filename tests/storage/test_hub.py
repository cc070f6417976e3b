"""`hf://` and the hub's downloads, against an imitation of the hub on loopback."""

import contextlib
import functools
import hashlib
import http.server
import json
import random
import re
import threading
from urllib.parse import unquote

import fsspec
import huggingface_hub
import pytest
from huggingface_hub import constants

from megatron_pp.errors import HubError, StoreRefusedError
from megatron_pp.hub import find_file
from megatron_pp.storage.retry import Retry
from megatron_pp.storage.store import Store

CONTENT = random.Random(0).randbytes(6_000_000)
URL = "hf://datasets/org/tokens"


class Hub(http.server.ThreadingHTTPServer):
    """One repository, under any name. Each commit is a dict of files, and its hash is its number."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits = [{"a.bin": CONTENT}]
        self.requests, self.bytes_sent = 0, 0
        self.refusal = None
        """The status and the error code with which each request for a file is answered."""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = unquote(self.path).partition("?")[0]
        named = re.search("[0-9]{40}", path)
        number = int(named[0]) if named else len(self.server.commits) - 1
        files, commit = self.server.commits[number], f"{number:040}"
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(it), "oid": digest(it)} for name, it in files.items()]
            return self.reply(200, json.dumps(listing).encode())
        if path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": "org/tokens", "sha": commit}).encode())
        content = files.get(path.rpartition("/")[2])
        if refusal := self.server.refusal or (content is None and (404, "EntryNotFound")):
            return self.reply(refusal[0], b"", {"X-Error-Code": refusal[1], "X-Repo-Commit": commit})
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, content[int(asked[1]) : int(asked[2]) + 1])
        return self.reply(200, content, {"ETag": digest(content), "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(content)
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha256(content).hexdigest()[:40]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client has read HF_ENDPOINT and its other variables already, so they are set where it keeps them."""
    with Hub() as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.endpoint, "token": False})
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=server.endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        yield server


def test_a_range_is_one_request_for_only_its_bytes_and_a_later_commit_is_not_mixed_in(hub):
    store = Store(URL, "data_cfg.paths")
    known = store.entry("a.bin")
    assert store.read_range("a.bin", known, 100, 4100) == (CONTENT[100:4100], known) and known.version
    hub.commits.append({"a.bin": CONTENT[::-1]})
    hub.requests = hub.bytes_sent = 0
    assert store.read_range("a.bin", known, 9000, 13_000) == (CONTENT[9000:13_000], known)
    assert (hub.requests, hub.bytes_sent) == (1, 4000)
    assert Store(URL, "data_cfg.paths").read_range("a.bin", known, 0, 10)[1] != known


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_is_refused_at_once(hub, status):
    hub.refusal, outages = (status, "GatedRepo"), []
    store = Store(URL, "data_cfg.paths", Retry(1, outages.append))
    with pytest.raises(StoreRefusedError, match=r"denies access .*gated repo.* set HF_TOKEN"):
        store.read_range("a.bin", store.entry("a.bin"), 0, 10)
    assert not outages


def test_a_fault_of_the_hub_does_not_pass_for_an_absent_file(hub):
    hub.commits = [{"chat_template.jinja": b"{{ messages }}"}]
    assert find_file("org/model", "absent.json", "tokenizer", required=False) is None
    hub.refusal = (507, "Overloaded")  # the client would spend half a minute on retries of a 503
    with pytest.raises(HubError, match="did not give its chat_template"):
        find_file("org/model", "chat_template.jinja", "tokenizer", required=False)
    assert find_file("org/model", "absent.json", "tokenizer", required=False) is None
    hub.refusal = (403, "a mirror that has no such file")
    assert find_file("org/model", "other.json", "tokenizer", required=False) is None
