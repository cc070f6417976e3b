"""Token files in a real S3 server and on a web server, against the same files on disk."""

# ruff: noqa: F811 (the fixture s3 is imported)

import contextlib
import errno
import functools
import http.server
import logging
import os
import re
import struct
import subprocess
import threading

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import DataConfig
from megatron_pp.config.data import RecordKeys
from megatron_pp.data.formats import token_stream, url_store
from megatron_pp.data.formats.indexed_dataset import INDEX_HEADER, INDEX_MAGIC, IndexedStream
from megatron_pp.data.formats.url_path import UrlPath
from megatron_pp.data.tokenize.preprocess import preprocess
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer
from megatron_pp.errors import DataInStoreError, StoreDownError
from megatron_pp.storage import range_cache
from megatron_pp.storage.range_cache import BLOCK_BYTES, CACHE_FILE, BlockCache
from megatron_pp.storage.retry import Retry
from megatron_pp.storage.store import Store
from megatron_pp.utils import background
from tests.data.test_corpus import open_corpus
from tests.data.test_text import save_tokenizer
from tests.faulty_proxy import FAULTS, FaultyProxy, in_use, no_driver_retries, proxy  # noqa: F401
from tests.helpers import error_of
from tests.long import long_case, long_except
from tests.s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, s3  # noqa: F401
from tests.sft.test_chat import save_jsonl, turns
from tests.slow_link import SlowLink

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "megatron_pp" / CACHE_FILE


@pytest.fixture
def link(s3, monkeypatch):
    with in_use(SlowLink(s3.port), monkeypatch) as link:
        yield link


def write_pair(prefix, lengths, seed=0):
    """Writes a .bin/.idx pair of random tokens below 64."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    lengths = np.asarray(lengths)
    np.random.default_rng(seed).integers(64, size=lengths.sum(), dtype="<u2").tofile(f"{prefix}.bin")
    arrays = lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(INDEX_HEADER.pack(INDEX_MAGIC, 1, 8, len(lengths), len(lengths) + 1))
        index.writelines(array.tobytes() for array in arrays)
    return prefix


def uneven(count, seed=0):
    return 1 + np.random.default_rng(seed).lognormal(3, 1, count).astype(int)


def assert_same_data(found, expected, samples=24):
    assert [it.content_id for it in found.datasets] == [it.content_id for it in expected.datasets]
    assert [it.record for it in found.datasets] == [it.record for it in expected.datasets]
    assert found.vocab_size == expected.vocab_size
    for read in (lambda it: it.train_batch(5, samples, 4), lambda it: it.validation_batches(1, 4, 2)):
        torch.testing.assert_close(read(found), read(expected), rtol=0, atol=0)


def write_every_format(folder):
    tokens = np.random.default_rng(0).integers(4, 200, size=(6, 9000), dtype="<u2")
    write_pair(folder / "pair.v1", uneven(3000))
    np.save(folder / "rows.npy", tokens[0].reshape(-1, 30))
    np.save(folder / "flat.npy", tokens[1].astype(">i4"))
    tokens[2].tofile(folder / "bare.bin")
    (folder / "llm_c.bin").write_bytes(struct.pack("<iii1012x", 20240520, 1, 9000) + tokens[3].tobytes())
    tokens[4].tofile(folder / "trove.ds")
    np.arange(90, 9001, 90).tofile(folder / "trove.ds.index")
    (tokens[5] % 2).astype("u1").tofile(folder / "trove.ds.loss")
    chats = save_jsonl(folder / "chats.jsonl", [{"messages": turns(f"{n}+1?", f"{n + 1}")} for n in range(300)])
    preprocess([str(chats)], ByteTokenizer(), folder / "chats", RecordKeys(), 1, False)
    return ["pair.v1", "rows.npy", "flat.npy", "bare.bin", "llm_c.bin", "trove.ds.index", "chats.idx"]


def test_every_format_gives_the_samples_and_the_identity_of_its_local_copy(s3, tmp_path):
    names = write_every_format(s3.objects)
    settings = {"token_dtype": "uint16", "seq_len": 40, "val_fraction": 0.1, "weights": [1] * len(names)}
    local = open_corpus(*(s3.objects / name for name in names), **settings)
    assert_same_data(open_corpus(*map(s3.url, names), **settings), local, samples=56)
    another_tokenizer = functools.partial(open_corpus, tokenizer=save_tokenizer(tmp_path / "tokenizer"))
    assert "was tokenized with bytes" in error_of(another_tokenizer, s3.url("chats"))
    (s3.objects / "chats.mask").unlink()
    assert f"{s3.url('chats.mask')}, which marks the responses: No such" in error_of(open_corpus, s3.url("chats"))


def write_shards(folder):
    # "a-1" sorts before "a/" as a text, and after it as a path.
    for seed, name in enumerate(["a-1", "a/b", "a/c/d", "a/.hidden", ".old/e", "z [1]", "part_1", "part_2"]):
        write_pair(folder / "set" / name, uneven(20, seed), seed)
    (folder / "set" / "a" / "c" / "README.md").write_text("about")
    return folder


NAMES = ["set", "set/", "set/*", "set/**/*.bin", "set/**/c", "set/*/[bc]*", "set/part_?", "set/z [1]", "s*t/a/.h*"]


def test_folders_and_globs_give_the_shards_of_their_local_copy_in_order(s3):
    write_shards(s3.objects)
    for name in NAMES:
        found, expected = open_corpus(s3.url(name)).streams, open_corpus(s3.objects / name).streams
        assert [it.name for it in found] == [s3.url(os.path.relpath(it.name, s3.objects)) for it in expected], name
    assert len(open_corpus(f"s3://{BUCKET}").streams) == 6


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_other_drivers_give_the_same_samples(tmp_path, protocol):
    folder = write_shards(tmp_path / "copy")
    if protocol == "memory":
        fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    for name in ("set", "set/part_*"):
        found = open_corpus(f"{protocol}://{folder}/{name}", val_fraction=0.1)
        assert_same_data(found, open_corpus(folder / name, val_fraction=0.1))


@contextlib.contextmanager
def web_server(folder, answers_ranges, cut_off=()):
    """Serves a folder to requests with the signature `sig=open-sesame`. Each true `cut_off` halves one answer."""
    cut_off = iter(cut_off)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if not self.path.endswith("?sig=open-sesame"):
                return self.send_error(403)
            if not (answers_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")))):
                return super().send_head()
            content = (folder / self.path[1:].partition("?")[0]).read_bytes()[int(asked[1]) : int(asked[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if next(cut_off, False) else content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_an_answer_that_is_cut_off_is_asked_for_again(tmp_path, caplog):
    local = open_corpus(write_pair(tmp_path / "web" / "a", uneven(500)))
    with web_server(tmp_path / "web", answers_ranges=True, cut_off=[True]) as root:
        assert_same_data(open_corpus(f"{root}/a.bin?sig=open-sesame"), local)
    assert "trying again" in caplog.text


@pytest.mark.parametrize("fault", long_except([*FAULTS, "cut_unsized"], "expired"))
def test_a_fault_in_any_one_request_changes_no_sample(s3, proxy, no_driver_retries, tmp_path, monkeypatch, fault):
    write_pair(s3.objects / "set" / "a", uneven(500))
    local = open_corpus(s3.objects / "set")
    monkeypatch.setattr(background, "_THREADS", 1)  # so that each round sends the same requests
    assert_same_data(open_corpus(s3.url("set"), cache_dir=str(tmp_path / "unbroken")), local)
    for number in range(1, len(proxy.requests) + 1):
        proxy.reset()
        proxy.spoil(number, fault, persistent=True)
        assert_same_data(open_corpus(s3.url("set"), cache_dir=str(tmp_path / str(number))), local)
        assert proxy.spoiled


@pytest.mark.parametrize("fault", long_except(["cut", "cut_headers", "cut_unsized", "cut_chunked"], "cut_unsized"))
def test_a_web_servers_reply_that_is_cut_is_neither_a_short_file_nor_an_empty_folder(tmp_path, fault):
    content = write_pair(tmp_path / "web" / "a", uneven(500)).with_suffix(".bin").read_bytes()
    with (
        web_server(tmp_path / "web", answers_ranges=True) as root,
        contextlib.closing(FaultyProxy(int(root.rpartition(":")[2]))) as proxy,
    ):
        store = Store(f"{proxy.endpoint}?sig=open-sesame", "pretrained", Retry(60))
        for is_right in (
            lambda: store.read("a.bin") == content,
            lambda: store.download("a.bin", tmp_path / "copy") and (tmp_path / "copy").read_bytes() == content,
            lambda: store.read_range("a.bin", store.entry("a.bin"), 10, 500)[0] == content[10:500],
            lambda: sorted(store.names_in("")) == ["a.bin", "a.idx"],
        ):
            proxy.reset()
            proxy.spoil(1, fault, only=lambda request: request.method == "GET")
            assert is_right() and proxy.spoiled


def test_a_web_server_gets_the_signature_with_every_file_and_must_answer_ranges(tmp_path):
    local = open_corpus(write_pair(tmp_path / "web" / "a", uneven(500)))
    with web_server(tmp_path / "web", answers_ranges=True) as root:
        found = open_corpus(f"{root}/a.bin?sig=open-sesame")
        assert_same_data(found, local)
        assert found.streams[0].name == f"{root}/a.bin"
        assert "denies access" in (error := error_of(open_corpus, f"{root}/a.bin?sig=not-the-word"))
        assert "not-the-word" not in error
    write_pair(tmp_path / "web" / "large", uneven(50_000))
    with web_server(tmp_path / "web", answers_ranges=False) as root:
        assert "support range requests" in error_of(open_corpus, f"{root}/large.bin?sig=open-sesame")


@given(st.lists(st.sampled_from([0, 1, 2, 3, 400]), min_size=1, max_size=300).filter(sum), st.randoms())
def test_the_search_finds_the_document_of_any_token(tmp_path_factory, lengths, random):
    stream = IndexedStream(write_pair(tmp_path_factory.mktemp("search") / "a", lengths), "a")
    expected = np.repeat(np.arange(len(lengths)), lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_stream, "_SEARCH_BLOCK", 3)
        patch.setattr(token_stream, "_BLOCKS_BETWEEN_LANDMARKS", 4)
        tokens = [0, len(expected) - 1, *random.choices(range(len(expected)), k=40)]
        assert [stream.document_at(token) for token in tokens] == expected[tokens].tolist()


def test_only_ranges_are_fetched_many_at_once_and_a_restart_finds_them_cached(s3, link, monkeypatch):
    local = open_corpus(write_pair(s3.objects / "a", uneven(300_000)), seq_len=2048, vocab_size=64)
    size = sum(path.stat().st_size for path in s3.objects.iterdir())
    open_url = functools.partial(open_corpus, s3.url("a"), seq_len=2048, vocab_size=64)
    # What a sample fetches depends on the samples before it, whose searches leave landmarks and whose requests can set
    # off reading ahead. Threads take the samples in any order, so bytes are counted with one, in the seed's order.
    with monkeypatch.context() as patch:
        patch.setattr(background, "_THREADS", 1)
        corpus = open_url()
        assert link.bytes_down < size / 25
        link.requests = link.bytes_down = 0
        torch.testing.assert_close(corpus.train_batch(0, 16, 4), local.train_batch(0, 16, 4))
        # A sample is one range of tokens, and one or two of each of the index's two arrays.
        assert link.requests <= 16 * 4 and link.bytes_down < 16 * 100_000
        link.bytes_down = 0
        torch.testing.assert_close(open_url().train_batch(0, 16, 4), local.train_batch(0, 16, 4))
        assert link.bytes_down < BLOCK_BYTES
    link.most_open_requests, link.latency = 0, 0.2
    torch.testing.assert_close(corpus.train_batch(16, 16, 4), local.train_batch(16, 16, 4))
    assert link.most_open_requests > 4


def test_data_too_large_to_download_for_its_vocabulary_asks_for_it(tmp_path):
    for name in "ab":
        with open(tmp_path / f"{name}.bin", "wb") as file:
            file.write(name.encode() + b"\0" + name.encode() + b"\0")
            file.truncate(2 * 9_000_000)
    assert open_corpus(tmp_path / "*.bin", token_dtype="uint16").vocab_size == ord("b") + 1
    error = error_of(functools.partial(open_corpus, token_dtype="uint16"), f"file://{tmp_path}/*.bin")
    assert "too large to scan for its vocabulary; set model_cfg.vocab_size" in error


def test_a_pass_over_a_file_takes_few_requests(s3, link):
    write_pair(s3.objects / "a", [500_000])
    (stream,) = open_corpus(s3.url("a"), vocab_size=64).streams
    link.requests = 0
    found = np.concatenate([stream.read(start, start + 1000) for start in range(0, 500_000, 1000)])
    assert (found == np.fromfile(s3.objects / "a.bin", "<u2")).all() and link.requests < 20


@pytest.mark.parametrize("gigabytes", [1e-5, 2e-4])
def test_the_cache_keeps_its_bound_even_below_one_batch(tmp_path, cache, gigabytes):
    prefix = write_pair(tmp_path / "a", uneven(30_000))
    url, settings = f"file://{prefix}", {"seq_len": 4096, "vocab_size": 64}
    open_corpus(url, url_cache_gb=0.01, **settings).train_batch(0, 100, 4)
    assert cache.stat().st_blocks * 512 > 1e6
    assert_same_data(open_corpus(url, url_cache_gb=gigabytes, **settings), open_corpus(prefix, **settings), samples=100)
    assert os.listdir(cache.parent) == [CACHE_FILE] and 0 < cache.stat().st_size <= gigabytes * 1e9
    assert "holds no block" in error_of(functools.partial(open_corpus, url_cache_gb=1e-6), url)


def test_a_torn_cache_and_a_full_disk_change_no_sample(tmp_path, cache, caplog, monkeypatch):
    prefix = write_pair(tmp_path / "a", uneven(3000))
    open_url = functools.partial(open_corpus, f"file://{prefix}", url_cache_gb=0.001)
    open_url()
    content = np.fromfile(cache, "u1")
    content[::4096] ^= 1
    content.tofile(cache)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(range_cache.os, "pwrite", full_disk)
    assert_same_data(open_url(), open_corpus(prefix))
    assert caplog.text.count("No space left on device") == 1


def test_a_slot_of_format_version_1_is_read(tmp_path):
    block = bytes(range(16)) * 511
    digest = subprocess.run(["sha256sum"], input=struct.pack("<QQQ", 5, 0, 2) + block, capture_output=True).stdout
    (tmp_path / "url_blocks_v1").write_bytes(bytes(3 * 8192) + block + bytes.fromhex(digest[:32].decode()))
    cache = BlockCache(tmp_path, 4.5 * 8192 / 1e9, warns=True)
    assert (cache.get(5, 2), cache.get(5, 6), cache.get(5, 1)) == (block, None, None)


def read_in_step(environment, url):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        stores = url_store.Stores(DataConfig(), "data_cfg.paths")
        stream = IndexedStream(UrlPath(*stores.locate(url)), "a")
        torch.distributed.barrier()
        return [stream.read(start, start + 10).tolist() for start in range(0, 500_000, 50_000)]


def test_the_ranks_of_a_node_fetch_a_range_once(s3, link, ranks, cache):
    write_pair(s3.objects / "a", [500_000])
    link.latency = 0.05
    environment = s3.environment | link.environment | {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
    expected = np.fromfile(s3.objects / "a.bin", "<u2").reshape(10, -1)[:, :10].tolist()
    assert ranks.run(2, read_in_step, environment, s3.url("a")) == [expected] * 2
    assert 10 * BLOCK_BYTES < link.bytes_down < 15 * BLOCK_BYTES


@pytest.mark.parametrize("change", ["changed", long_case("shortened"), long_case("deleted")])
@pytest.mark.parametrize("protocol", ["s3", "file"])
def test_a_file_that_changes_is_never_mixed_with_what_is_cached(s3, protocol, change):
    prefix = write_pair(s3.objects / "a", [500_000])
    url = s3.url("a") if protocol == "s3" else f"file://{prefix}"
    (stream,) = open_corpus(url, vocab_size=64).streams
    before = stream.read(0, 100)
    write_pair(prefix, [500_000 if change == "changed" else 1000], seed=1)
    if change == "deleted":
        (s3.objects / "a.bin").unlink()
    with pytest.raises(
        DataInStoreError, match=f"a.bin was {'deleted' if change == 'deleted' else 'changed'} while the run"
    ):
        stream.read(20_000, 20_100)
    if change != "deleted":
        (again,) = open_corpus(url, vocab_size=64).streams
        assert again.read(0, 100).tolist() == np.fromfile(f"{prefix}.bin", "<u2")[:100].tolist() != before.tolist()


def test_bad_urls_are_named_with_their_fix_and_without_credentials(s3):
    write_pair(s3.objects / "a", [100])
    (s3.objects / "a.idx").rename(s3.objects / "b.idx")
    (s3.objects / "text.jsonl").write_text('{"text": "a"}')
    login = f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}"
    for url, expected in {
        f"{login}/absent": f"data_cfg.paths: s3://{BUCKET}/absent does not exist",
        f"{login}/*.npy": "matches no file; check the bucket and the path",
        "s3://no-such-bucket/a": "does not exist",
        f"{login}/a": f"cannot read s3://{BUCKET}/a.idx: No such file",
        f"{login}/b": f"cannot read s3://{BUCKET}/b.bin: No such file",
        f"{login}/text.jsonl": "tokenize it with megatron-pp preprocess and upload the output",
        f"s3://{ACCESS_KEY}:wrong-password@{BUCKET}/a": f"data_cfg.paths=s3://{BUCKET}/a denies access",
        f"simplecache::{login}/a": "name the store alone",
        "s4://bucket/a": "knows no protocol 's4'",
    }.items():
        assert expected in (error := error_of(open_corpus, url))
        assert not re.search(f"{ACCESS_KEY}|{re.escape(SECRET_KEY)}|wrong-password", error)
    error = error_of(preprocess, [f"{login}/text.jsonl"], ByteTokenizer(), s3.folder / "out", RecordKeys(), 1, False)
    assert error.startswith(f"s3://{BUCKET}/text.jsonl is a URL") and "download it" in error


def test_a_store_that_accepts_and_never_answers_is_given_up_on(s3, link, monkeypatch, caplog):
    write_pair(s3.objects / "a", [500_000])
    corpus = open_corpus(s3.url("a"), vocab_size=64, url_retry_minutes=0.005)
    monkeypatch.setattr("megatron_pp.storage.store.SHORTEST_SILENCE_SECONDS", 0.1)
    link.is_silent, threads = True, set(threading.enumerate())
    with pytest.raises(StoreDownError, match=r"url_retry_minutes=0.005: .* does not answer"):
        corpus.train_batch(0, 8, 8)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert (left := set(threading.enumerate()) - threads) and all(thread.daemon for thread in left)
    link.is_silent = False
