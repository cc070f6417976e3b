"""A Store on a plain folder, in memory, and with drivers that freeze or fail."""

import contextlib
import errno
import os
import ssl
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from megatron_pp.errors import NotInStoreError, StoreDownError, StoreRefusedError
from megatron_pp.storage import drivers
from megatron_pp.storage import store as store_module
from megatron_pp.storage.retry import Retry
from megatron_pp.storage.store import Store


def assert_local_faults_are_plain(url, names, folder):
    outages = []
    store = Store(url, "mirror", Retry(1, outages.append))
    (full := folder / "full").symlink_to("/dev/full")
    cases = [(errno.ENOSPC, store.download, name, full) for name in names]
    cases += [
        (errno.ENOENT, store.upload, folder / "pruned", "new"),
        (errno.EISDIR, store.upload, folder, "new"),
        (errno.EIO, store.upload, Path("/proc/self/mem"), "new"),  # it opens, and cannot be read
    ]
    for number, transfer, *arguments in cases:
        with pytest.raises(OSError) as caught:
            transfer(*arguments)
        assert caught.value.errno == number
    assert not outages and store.read("new") is None


def assert_no_path_is_a_glob(url_of, folder):
    """Each pattern, as a store's root and as a name in it, matches `run1`, or is `run1` if a parser cuts it."""
    (source := folder / "source [1]").write_bytes(b"uploaded")
    neighbour = Store(url_of("run1"), "mirror")
    for name in ("run1/run1", "run1/other"):
        neighbour.write(name, b"neighbour's")
    for odd in ("run[1]", "run?", "run*", "run1#2", "run1?2"):
        store = Store(url_of(odd), "mirror")
        assert store.files_under("") == {} and store.names_in(odd) == [] and store.read(f"{odd}/{odd}") is None
        store.write(f"{odd}/{odd}", b"written")
        store.upload(source, f"{odd}/up{odd}")
        store.copy(f"{odd}/{odd}", "run1/run1")
        assert store.files_under("").keys() == {f"{odd}/{odd}", f"{odd}/up{odd}", "run1/run1"}
        assert sorted(store.names_in(odd)) == [odd, f"up{odd}"]
        assert store.download(f"{odd}/up{odd}", folder / odd) and (folder / odd).read_bytes() == b"uploaded"
        for name in store.files_under(odd):
            store.remove_file(f"{odd}/{name}")
        store.remove_empty_folders(odd)
        assert list(store.files_under("")) == ["run1/run1"] and store.read("run1/run1") == b"written"
    assert {neighbour.read(name) for name in ("run1/run1", "run1/other")} == {b"neighbour's"}


@pytest.mark.parametrize("protocol", ["", "file://", "memory://"])
def test_no_path_is_a_glob(tmp_path, protocol):
    assert_no_path_is_a_glob(lambda name: f"{protocol}{tmp_path}/store/{name}", tmp_path)


def test_local_faults_are_plain_and_a_folders_own_faults_are_a_stores(tmp_path):
    store = Store(str(tmp_path / "store"), "mirror")
    store.write("a", b"abc")
    assert_local_faults_are_plain(str(tmp_path / "store"), ["a"], tmp_path)
    (tmp_path / "store" / "full").symlink_to("/dev/full")
    with pytest.raises(StoreDownError, match="No space left"):
        store.upload(tmp_path / "store" / "a", "full")
    with pytest.raises(StoreRefusedError):
        store.upload(tmp_path / "store" / "a", "a/b")
    with pytest.raises(NotInStoreError):
        store.copy("absent", "b")
    assert not store.download("absent", tmp_path / "b") and not (tmp_path / "b").exists()


@pytest.fixture
def driver():
    """The class behind `odd://`, whose methods a test may replace."""

    class Odd(LocalFileSystem):
        protocol = "odd"

    fsspec.register_implementation("odd", Odd, clobber=True)
    return Odd


def test_a_subfolder_that_cannot_be_listed_does_not_pass_for_an_empty_one(tmp_path, driver):
    def ls(self, path, **options):
        if path.endswith("inner"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return LocalFileSystem.ls(self, path, **options)

    driver.ls = ls
    store = Store(f"odd://{tmp_path}", "mirror")
    store.write("outer/inner/a", b"")
    with pytest.raises(StoreDownError):
        store.files_under("")


def test_a_stall_counts_as_outage_so_a_short_retry_sends_one_request(tmp_path, driver, monkeypatch):
    thawed, calls = threading.Event(), []
    driver.cat_file = lambda *_: calls.append(1) or thawed.wait()
    monkeypatch.setattr(store_module, "SHORTEST_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(store_module, "SILENCE_SECONDS", 1e6)
    with pytest.raises(StoreDownError, match="does not answer"):
        Store(f"odd://{tmp_path}", "mirror", Retry(1)).read("a")
    thawed.set()
    assert calls == [1]


def test_an_abandoned_download_does_not_write_after_its_retry(tmp_path, monkeypatch):
    thawed, has_ended, tries = threading.Event(), threading.Event(), []

    def chunks(self, path):
        tries.append(path)
        if len(tries) == 1:
            try:
                yield b"stale "
                thawed.wait()
                yield b"bytes, and more of them"
            finally:
                has_ended.set()
        else:
            yield b"the whole "
            thawed.set()
            has_ended.wait(0.5)
            yield b"file"

    (tmp_path / "a").touch()
    monkeypatch.setattr(drivers.Driver, "chunks", chunks)
    monkeypatch.setattr(store_module, "_SILENCE_WITHIN_A_PART_SECONDS", 1)
    assert Store(str(tmp_path), "mirror", Retry(60)).download("a", tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == b"the whole file"


@pytest.mark.parametrize("gets_further", [True, False])
def test_a_transfer_that_keeps_breaking_is_retried_only_while_it_gets_further(tmp_path, monkeypatch, gets_further):
    """Each try takes a minute on the retry's clock, which allows an outage of a minute and a half."""
    tries = []

    def chunks(self, path):
        tries.append(path)
        yield b"a" * (len(tries) if gets_further else 1)
        if len(tries) < 5:
            raise ConnectionResetError

    (tmp_path / "a").touch()
    monkeypatch.setattr(drivers.Driver, "chunks", chunks)
    monkeypatch.setattr("megatron_pp.storage.retry.time", SimpleNamespace(monotonic=lambda: 60.0 * len(tries)))
    with contextlib.suppress(StoreDownError):
        Store(str(tmp_path), "mirror", Retry(90)).download("a", tmp_path / "b")
    assert (len(tries), (tmp_path / "b").exists()) == ((5, True) if gets_further else (3, False))


def test_closing_ends_a_request_and_its_retries(tmp_path, driver):
    store, outages = Store(f"odd://{tmp_path}", "mirror", Retry(1e6, lambda error: outages.append(error))), []
    driver.cat_file = lambda *_: store.close() or time.sleep(30)
    with pytest.raises(StoreDownError, match="was closed"):
        store.read("a")
    assert not outages


def test_a_client_whose_connection_broke_is_replaced(tmp_path, driver):
    clients = []

    def cat_file(self, path):
        clients.append(self)
        if self is clients[0]:
            raise EOFError
        return b"abc"

    driver.cat_file = cat_file
    assert Store(f"odd://{tmp_path}", "mirror", Retry(5)).read("a") == b"abc"


def test_a_driver_that_would_cut_its_path_is_refused(tmp_path, driver):
    """SFTP's parses the path as a URL, so that `run?1` and `run?2` would be one folder."""
    driver._strip_protocol = classmethod(lambda _, url: fsspec.utils.infer_storage_options(url)["path"])
    with pytest.raises(StoreRefusedError, match="would drop"):
        Store(f"odd://host{tmp_path}/run?1", "mirror").write("a", b"")


class HttpError(Exception):
    """It has the name and the field of gcsfs's."""

    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("error", "at_first", "later"),
    [
        (OSError("Forbidden: b/o\nno storage.objects.get access"), StoreRefusedError, StoreRefusedError),
        (HttpError(401), StoreRefusedError, StoreDownError),
        (HttpError(429), StoreDownError, StoreDownError),
        (ssl.SSLError(errno.EPERM, "bad record mac"), StoreDownError, StoreDownError),
        (OSError(errno.EROFS, "read-only"), StoreRefusedError, StoreRefusedError),
    ],
)
def test_errors_of_other_drivers_before_and_after_a_first_answer(tmp_path, driver, error, at_first, later):
    def cat_file(*_):
        raise error

    driver.cat_file = cat_file
    store = Store(f"odd://{tmp_path}", "mirror")
    for expected in (at_first, later):
        with pytest.raises(expected):
            store.read("a")
        store.names_in("")
