"""The datasets of a run: opened, checked, split and blended."""

import functools
import logging
from pathlib import Path

from torch import Tensor

from megatron_pp.config.data import BUILTIN_CORPUS, DataConfig
from megatron_pp.data.documents import read_documents, read_source_code, standard_library_files
from megatron_pp.data.indexed import TokenStream
from megatron_pp.data.order import blend
from megatron_pp.data.packing import WholeDocumentWindows, Windows, collate, validation_start, windows_of
from megatron_pp.data.sources import Source, find_source
from megatron_pp.data.token_cache import cached_tokens
from megatron_pp.data.tokenizer import load_tokenizer
from megatron_pp.errors import DataError
from megatron_pp.files import user_cache_dir
from megatron_pp.parallel.mesh import Mesh
from megatron_pp.seeds import derive_seed

logger = logging.getLogger(__name__)


class Corpus:
    """Every rank builds one. A fault that any rank finds is raised on all."""

    def __init__(self, cfg: DataConfig, vocab_size: int | None, seed: int, mesh: Mesh) -> None:
        self._cfg, self._mesh = cfg, mesh
        with mesh.failing_together():
            sources = [_find(path) for path in cfg.paths]
            has_text = any(source.files for source in sources)
            self.tokenizer = load_tokenizer(cfg.tokenizer) if cfg.tokenizer or has_text else None
            opened = [self._open(path, source) for path, source in zip(cfg.paths, sources, strict=True)]
            self.streams = [stream for streams in opened for stream in streams]
            scanned = {i: self.streams[i].highest_id() for i in range(mesh.rank, len(self.streams), mesh.world_size)}
        sizes = mesh.gather([[stream.num_tokens for stream in streams] for streams in opened])
        highest_ids = {index: highest for found in mesh.gather(scanned) for index, highest in found.items()}
        with mesh.failing_together():
            _require_same_on_all_ranks(cfg.paths, sizes)
            self.vocab_size = vocab_size or self._infer_vocab_size(max(highest_ids.values()))
            self._train: list[Windows] = []
            self._validation: list[Windows] = []
            for index, stream in enumerate(self.streams):
                stream.require_within(self.vocab_size, highest_ids[index])
                cut = validation_start(stream, cfg.val_fraction)
                self._train.append(windows_of(stream, 0, cut, cfg.seq_len, derive_seed(seed, "data", index)))
                if not self._train[-1].per_epoch:
                    raise DataError(f"{stream.name} has too few tokens to train on; add data or lower val_fraction")
                # Unseeded, so that runs with different seeds are scored on the same text.
                self._validation.append(windows_of(stream, cut, stream.num_tokens, cfg.seq_len, index))
                self._warn_of_cut_chats(self._train[-1])
        self._weights = _stream_weights(cfg.weights, [len(streams) for streams in opened], self._train)
        self.train_tokens = sum(windows.num_tokens for windows in self._train)
        self.validation_tokens = sum(windows.num_tokens for windows in self._validation)

    def _open(self, path: str, source: Source) -> list[TokenStream]:
        if source.passed_over and self._mesh.rank == 0:
            logger.warning("%s: %s", path, source.passed_over_warning())
        if source.prefixes:
            return [TokenStream(prefix, f"{prefix}.bin") for prefix in source.prefixes]
        assert self.tokenizer is not None
        cache_dir = Path(self._cfg.cache_dir).expanduser() if self._cfg.cache_dir else user_cache_dir()
        if path == BUILTIN_CORPUS:
            return [cached_tokens(path, source.files, read_source_code, "", self.tokenizer, cache_dir)]
        keys = self._cfg.record_keys()
        reading = [keys.prompt, keys.response] if keys.prompt or keys.response else keys.text
        read = functools.partial(read_documents, keys=keys)
        return [cached_tokens(path, source.files, read, reading, self.tokenizer, cache_dir)]

    def _warn_of_cut_chats(self, windows: Windows) -> None:
        if isinstance(windows, WholeDocumentWindows) and len(windows.lengths_cut) and self._mesh.rank == 0:
            logger.warning(
                "%s: %d of %d documents do not fit data_cfg.seq_len=%d, so their later tokens do not see the prompt; "
                "all would fit %d",
                windows.stream.name,
                len(windows.lengths_cut),
                windows.stream.num_documents,
                self._cfg.seq_len,
                windows.lengths_cut.max() - 1,
            )

    def _infer_vocab_size(self, highest_id: int) -> int:
        if self.tokenizer is not None:
            return self.tokenizer.vocab_size
        for stream in self.streams:
            if not stream.can_scan_fully:
                raise DataError(
                    f"{stream.name} is too large to scan for its vocabulary; "
                    "set model_cfg.vocab_size or data_cfg.tokenizer"
                )
        return highest_id + 1

    def train_batch(self, consumed: int, global_size: int, micro_size: int) -> list[dict[str, Tensor]]:
        """This data rank's micro-batches of the global batch that follows `consumed` samples."""
        share = global_size // self._mesh.dp
        start = consumed + self._mesh.dp_rank * share
        samples = [(self._train[dataset], sample) for dataset, sample in blend(self._weights, start, start + share)]
        return self._micro_batches(samples, micro_size)

    def validation_batches(self, count: int, global_size: int, micro_size: int) -> list[list[dict[str, Tensor]]]:
        """This data rank's share of up to `count` global batches, with no sequence twice."""
        held_out = [
            (windows, weight)
            for windows, weight in zip(self._validation, self._weights, strict=True)
            if windows.per_epoch
        ]
        if not held_out:
            return []
        order = blend([weight for _, weight in held_out], 0, count * global_size)
        samples = [
            (held_out[dataset][0], sample) for dataset, sample in order if sample < held_out[dataset][0].per_epoch
        ]
        batches = (samples[start : start + global_size] for start in range(0, len(samples), global_size))
        return [self._micro_batches(batch[self._mesh.dp_rank :: self._mesh.dp], micro_size) for batch in batches]

    def _micro_batches(self, samples: list[tuple[Windows, int]], size: int) -> list[dict[str, Tensor]]:
        rows = [windows.read(sample, self.vocab_size) for windows, sample in samples]
        return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def indexed_prefix(name: str) -> Path | None:
    """The prefix of the first .bin/.idx pair that `name` stands for, or None for text. It opens no data."""
    return next(iter(_find(name).prefixes), None)


def _find(name: str) -> Source:
    if name == BUILTIN_CORPUS:
        return Source([], standard_library_files(), [])
    try:
        return find_source(name)
    except DataError as error:
        raise DataError(f"data_cfg.paths: {error}") from None


def _require_same_on_all_ranks(paths: list[str], sizes_by_rank: list[list[list[int]]]) -> None:
    for rank, sizes in enumerate(sizes_by_rank):
        for path, first, theirs in zip(paths, sizes_by_rank[0], sizes, strict=True):
            if first != theirs:
                raise DataError(
                    f"data_cfg.paths: {path} has {sum(first):,} tokens on rank 0 and {sum(theirs):,} on rank {rank}; "
                    "give every node the same files"
                )


def _stream_weights(weights: list[float] | None, streams_of_path: list[int], train: list[Windows]) -> list[float]:
    """The shards of one path share its weight by their sizes."""
    sizes = [float(windows.per_epoch) for windows in train]
    if weights is None:
        return sizes
    shared: list[float] = []
    for weight, count in zip(weights, streams_of_path, strict=True):
        shards = sizes[len(shared) : len(shared) + count]
        total = sum(shards)
        shared += [weight * (size / total) for size in shards]
    return shared
