"""`hf://` and the hub's downloads, against an imitation of the hub on loopback."""

import contextlib
import functools
import hashlib
import http.server
import json
import os
import random
import re
import subprocess
import sys
import threading
from urllib.parse import unquote

import fsspec
import huggingface_hub
import pytest
from huggingface_hub import constants

from megatron_pp.data.tokenize.tokenizer_loading import has_tokenizer, tokenizer_files
from megatron_pp.errors import HubError, StoreRefusedError
from megatron_pp.storage.hub import find_file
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
        self.listing_refusal = None
        """The status with which each request for a model's list of files is answered."""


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
            if self.server.listing_refusal:
                return self.reply(self.server.listing_refusal, b"")
            info = {"id": "org/tokens", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        content = files.get(path.partition("/resolve/")[2].partition("/")[2])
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
        api = huggingface_hub.HfApi(endpoint=server.endpoint, token=False)
        monkeypatch.setattr("huggingface_hub.hf_api.model_info", api.model_info)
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
    with pytest.raises(HubError, match=r"did not give its chat_template.*403"):
        find_file("org/model", "chat_template.jinja", "tokenizer", required=False)


TOKENIZER = {"tokenizer.model": b"1", "tokenizer_config.json": b"2", "additional_chat_templates/tool_use.jinja": b"3"}
MODEL = {"config.json": b"{}", "original/tokenizer.json": b"4"}


def contents_of_tokenizer():
    return {name: path.read_bytes() for name, path in tokenizer_files("org/model", "pretrained").items()}


@pytest.mark.parametrize(("files", "expected"), [(MODEL | TOKENIZER, True), (MODEL, False)])
def test_one_request_tells_whether_a_model_has_a_tokenizer(hub, files, expected):
    hub.commits = [files]
    assert has_tokenizer("org/model", "pretrained") is expected and hub.requests == 1


def test_all_of_a_tokenizer_comes_from_the_hub_and_then_from_its_cache(hub, monkeypatch):
    hub.commits = [MODEL | TOKENIZER]
    assert contents_of_tokenizer() == TOKENIZER
    hub.listing_refusal, hub.refusal = 507, (507, "Overloaded")
    assert contents_of_tokenizer() == TOKENIZER
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    assert contents_of_tokenizer() == TOKENIZER and has_tokenizer("org/model", "pretrained")
    assert find_file("org/model", "generation_config.json", "pretrained", required=False) is None
    with pytest.raises(HubError, match=r"pretrained=org/other .*offline"):
        has_tokenizer("org/other", "pretrained")
    assert hub.requests == 0


def test_a_refusal_or_a_fault_does_not_pass_for_a_model_without_a_tokenizer(hub):
    hub.commits = [MODEL | TOKENIZER]
    hub.listing_refusal, hub.refusal = 401, (401, "RepoNotFound")
    with pytest.raises(HubError, match="401"):
        has_tokenizer("org/model", "pretrained")
    hub.listing_refusal, hub.refusal = 429, None
    assert find_file("org/model", "config.json", "pretrained")
    with pytest.raises(HubError, match="429"):
        has_tokenizer("org/model", "pretrained")
    hub.listing_refusal, hub.refusal = None, (403, "GatedRepo")
    with pytest.raises(HubError, match="gated model"):
        tokenizer_files("org/model", "pretrained")


def test_the_first_use_of_the_client_in_a_process_prints_nothing(tmp_path):
    code = "from megatron_pp.storage.hub import matching_files; matching_files('org/model', ['*'], 'pretrained')"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True)
    assert "did not give the list of its files" in done.stderr and not done.stdout
