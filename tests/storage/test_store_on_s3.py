"""A Store on a real S3 server, behind a proxy that injects faults into its requests."""

# ruff: noqa: F811 (fixtures are imported)

import http.server
import io
import os
import random
import shutil
import ssl
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from megatron_pp.errors import StoreDownError, StoreRefusedError
from megatron_pp.storage import store as store_module
from megatron_pp.storage.retry import Retry
from megatron_pp.storage.store import Store
from tests.faulty_proxy import FAULTS, MORE_FAULTS, no_driver_retries, proxy  # noqa: F401
from tests.long import long_case, long_except
from tests.s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, s3  # noqa: F401
from tests.storage.test_store import assert_local_faults_are_plain, assert_no_path_is_a_glob

CONTENT = random.Random(0).randbytes(3000)
BREAKS = [fault for fault in FAULTS + MORE_FAULTS if fault != "freeze"]


def put(s3, name, content=CONTENT):
    path = s3.objects / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    time.sleep(0.02)  # the server caches its folders for 5 ms, and would not see the file before then
    return path


def every_operation(store, s3, folder):
    """Returns a function for each operation, which runs it and returns whether the result was right."""
    source, target = put(s3, "run/a/old"), folder / "target"

    def leaves(name, action):
        action()
        is_right = (s3.objects / "run" / name).read_bytes() == CONTENT
        os.remove(s3.objects / "run" / name)
        return is_right

    def remove():
        put(s3, "run/b/doomed")
        store.remove_file("b/doomed")
        return not (s3.objects / "run/b/doomed").exists()

    return {
        "names_in": lambda: store.names_in("a") == ["old"],
        "files_under": lambda: {name: it["size"] for name, it in store.files_under("a").items()} == {"old": 3000},
        "entry": lambda: store.entry("a/old").size == 3000,
        "folder's entry": lambda: store.entry("a").is_folder,
        "read": lambda: store.read("a/old") == CONTENT,
        "read nothing": lambda: store.read("a/absent") is None,
        "read_range": lambda: store.read_range("a/old", store.entry("a/old"), 10, 900)[0] == CONTENT[10:900],
        "download": lambda: store.download("a/old", target) and target.read_bytes() == CONTENT,
        "write": lambda: leaves("b/written", lambda: store.write("b/written", CONTENT)),
        "upload": lambda: leaves("b/uploaded", lambda: store.upload(source, "b/uploaded")),
        "copy": lambda: leaves("b/copied", lambda: store.copy("a/old", "b/copied")),
        "remove_file": remove,
    }


@pytest.mark.parametrize("fault", long_except(BREAKS, "cut", "cut_unsized", "expired"))
def test_every_request_of_every_operation_survives_a_fault(s3, proxy, no_driver_retries, tmp_path, fault):
    outages = []
    store = Store(s3.url("run"), "mirror", Retry(60, outages.append))
    for name, operation in every_operation(store, s3, tmp_path).items():
        proxy.reset()
        assert operation(), name
        for number in range(1, len(proxy.requests) + 1):
            proxy.reset()
            proxy.spoil(number, fault, persistent=True)
            assert operation() and proxy.spoiled, (name, number)
    assert len(outages) >= 10


@pytest.mark.parametrize("fault", long_except(FAULTS, "503"))
def test_a_persistent_fault_outlasts_the_drivers_retries_and_without_ours_is_raised(s3, proxy, fault):
    put(s3, "run/a")
    store = Store(s3.url("run"), "mirror")
    for operation in (lambda: store.read("a"), lambda: store.names_in(""), lambda: store.write("b", CONTENT)):
        proxy.reset()
        proxy.spoil(1, fault, persistent=True)
        with pytest.raises(StoreDownError):
            operation()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(store_module, "_PART_BYTES", 700)


def test_a_download_asks_again_only_for_the_part_that_was_cut(s3, proxy, small_parts, tmp_path):
    Store(s3.url("run"), "mirror").write("a", CONTENT)  # with a checksum, which this server also sends with a range
    proxy.spoil(1, "cut", only=lambda request: request.range == "bytes=1400-2099")
    assert Store(s3.url("run"), "mirror", Retry(60)).download("a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == CONTENT
    starts = [int(request.range[6:].partition("-")[0]) for request in proxy.requests if request.range]
    assert sorted(starts) == [0, 700, 1400, 1400, 2100, 2800]


def test_a_file_that_is_replaced_during_its_download_is_not_mixed(s3, proxy, small_parts, tmp_path):
    put(s3, "run/a")
    other = Store(s3.url("run"), "mirror")
    entry = other.entry("a")
    other.write("a", CONTENT[::-1])
    store = Store(s3.url("run"), "mirror")
    store.entry = lambda name: entry
    with pytest.raises(StoreDownError, match="replaced"):
        store.download("a", tmp_path / "a")
    assert not (tmp_path / "a").exists()


@pytest.mark.long
@pytest.mark.parametrize("fault", ["drop_after", "expired"])
def test_an_upload_in_parts_survives_a_fault_in_its_last_request(s3, proxy, tmp_path, fault):
    """When the reply is lost, the driver completes the upload twice, and hears that there is no such upload."""
    (tmp_path / "large").write_bytes(content := CONTENT * 36_000)
    proxy.spoil(1, fault, only=lambda request: request.method == "POST" and "uploadId" in request.target)
    store = Store(s3.url("run"), "mirror", Retry(60))
    store.upload(tmp_path / "large", "large")
    assert proxy.spoiled and store.download("large", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content


def test_wrong_credentials_are_refused_at_once_even_by_a_reply_with_no_body(s3):
    put(s3, "run/a")
    outages = []
    for folder in ("/run/a", ""):
        store = Store(f"s3://{ACCESS_KEY}:wrong-password@{BUCKET}{folder}", "mirror", Retry(5, outages.append))
        with pytest.raises(StoreRefusedError, match="denies access") as caught:
            store.entry("")
        assert "wrong-password" not in str(caught.value) and not outages


def test_credentials_that_expire_are_read_again_from_their_file(s3, proxy, tmp_path, monkeypatch):
    put(s3, "run/a")
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    profile = f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key="
    file.write_text(profile + "the-old-secret")
    proxy.spoil(1, "expired")
    store = Store(s3.url("run"), "mirror", Retry(60, lambda _: file.write_text(profile + SECRET_KEY)))
    assert store.read("a") == CONTENT


def test_the_retry_clock_starts_again_after_any_answer(s3, proxy, no_driver_retries, monkeypatch):
    put(s3, "run/a")
    now, outages = [1.0], []
    monkeypatch.setattr("megatron_pp.storage.retry.time", SimpleNamespace(monotonic=lambda: now[0]))
    store = Store(s3.url("run"), "mirror", Retry(60, outages.append))
    for name, content in ("a", CONTENT), ("absent", None), ("a", CONTENT):
        proxy.spoil(1, "503")
        assert store.read(name) == content
        now[0] += 600
    assert len(outages) == 3


@pytest.mark.parametrize("direction", ["up", long_case("down")])
def test_a_transfer_that_outlasts_the_stall_timeout_is_waited_for(s3, proxy, tmp_path, monkeypatch, direction):
    """An upload must be much larger than the sockets' buffers, and a download small enough to be one request."""
    content = CONTENT * (12_000 if direction == "up" else 100)
    local, remote = tmp_path / "file", s3.objects / "run" / "file"
    put(s3, "run/other")
    (local if direction == "up" else remote).write_bytes(content)
    store = Store(s3.url("run"), "mirror")
    store.names_in("")
    monkeypatch.setattr(store_module, "SILENCE_SECONDS", 4)
    proxy.bytes_per_second = len(content) // 5
    if direction == "up":
        store.upload(local, "file")
    else:
        store.download("file", local)
    assert local.read_bytes() == remote.read_bytes() and store.bytes_moved > len(content) / 3


def test_a_frozen_server_is_given_up_on_and_transfers_no_bytes(s3, proxy, tmp_path, monkeypatch):
    (source := tmp_path / "source").write_bytes(CONTENT * 3000)
    store = Store(s3.url("run"), "mirror")
    monkeypatch.setattr(store_module, "SILENCE_SECONDS", 0.5)
    proxy.outage = "freeze"
    for operation in (lambda: store.read("a"), lambda: store.upload(source, "a")):
        with pytest.raises(StoreDownError, match="does not answer"):
            operation()
    assert store.bytes_moved == 0


def test_an_abandoned_write_is_not_sent_again_over_a_newer_one(s3, proxy, monkeypatch):
    store = Store(s3.url("run"), "mirror")
    store.names_in("")
    threads, proxy.outage = set(threading.enumerate()), "freeze"
    with monkeypatch.context() as patch, pytest.raises(StoreDownError):
        patch.setattr(store_module, "SILENCE_SECONDS", 0.3)
        store.write("a", b"old")
    (abandoned,) = [thread for thread in set(threading.enumerate()) - threads if thread.name == "background"]
    proxy.outage = None  # its connection breaks, and the driver wants to send it again
    store.write("a", b"newer")
    abandoned.join(60)
    assert not abandoned.is_alive() and store.read("a") == b"newer"


def test_local_faults_are_plain_and_not_retried(s3, small_parts, tmp_path):
    put(s3, "run/parts"), put(s3, "run/whole", b"abc")
    assert_local_faults_are_plain(s3.url("run"), ["parts", "whole"], tmp_path)


def test_no_key_is_a_glob_a_query_or_a_fragment(s3, tmp_path):
    assert_no_path_is_a_glob(s3.url, tmp_path)
    with pytest.raises(StoreRefusedError, match="names a version of one file"):
        Store(s3.url("run?versionId=1"), "mirror").write("a", b"")


def dechunked(stream):
    content = b""
    while size := int(stream.readline(), 16):
        content += stream.read(size)
        stream.readline()
    while stream.readline().strip():  # the trailers
        pass
    return content


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_over_tls_a_body_in_chunks_arrives_complete_and_can_be_sent_again(s3, tmp_path, monkeypatch):
    """Only over TLS does botocore send chunks inside chunks, as AWS expects. The tests' S3 server cannot read those."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            bodies.append(dechunked(io.BytesIO(dechunked(self.rfile))))
            self.send_response(500 if len(bodies) == 1 else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"https://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        try:
            Store(s3.url("run"), "mirror").write("a", CONTENT * 1000)
        finally:
            server.shutdown()
    assert bodies == [CONTENT * 1000] * 2
