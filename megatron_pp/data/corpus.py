"""The datasets of a run: checked, split and blended, each going on from where it stood."""

import logging
from collections import Counter

from torch import Tensor

from megatron_pp.config.data import DataConfig
from megatron_pp.data.datasets import Dataset, open_datasets
from megatron_pp.data.encoding import usual_stop_ids
from megatron_pp.data.epochs import Epochs
from megatron_pp.data.history import Cursor, Cut, Group, History, Phase, Source
from megatron_pp.data.notes import Notes, warn_of
from megatron_pp.data.order import Blend
from megatron_pp.data.packing import Sample, micro_batch
from megatron_pp.data.token_stream import TokenStream
from megatron_pp.data.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from megatron_pp.data.tokenizer_record import require_one_tokenizer
from megatron_pp.data.windows import WholeDocumentWindows, validation_start, windows_of
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError
from megatron_pp.seeds import derive_seed

logger = logging.getLogger(__name__)

_NO_INDEX = "a token file has no index, so it is one document; set data_cfg.tokenizer to split it at its end token"


class Corpus:
    """Every rank builds one. A fault that any rank finds is raised on all.

    `history` is that of a run which has had `consumed` samples. It is brought up to date, and kept as `self.history`.
    """

    def __init__(
        self,
        cfg: DataConfig,
        vocab_size: int | None,
        seed: int,
        mesh: Mesh,
        history: History | None = None,
        consumed: int = 0,
        is_quiet: bool = False,
    ) -> None:
        self._cfg, self._mesh = cfg, mesh
        self.history = history = history or History()
        with mesh.failing_together():
            named = load_tokenizer(cfg.tokenizer) if cfg.tokenizer else None
        known_texts = [source.files for source in _latest_first(history) if source.files]
        self.datasets = datasets = open_datasets(cfg, named, known_texts, bool(vocab_size or named), mesh)
        self.streams = [dataset.stream for dataset in datasets]
        self.tokenizer: Tokenizer | None = named or (ByteTokenizer() if any(it.was_text for it in datasets) else None)
        for dataset in datasets:
            number = history.sources.get(dataset.content_id, Source(len(history.sources), "")).number
            history.sources[dataset.content_id] = Source(number, dataset.stream.name, dataset.file_ids)
        self._epochs = {
            it.content_id: Epochs(it.stream, derive_seed(seed, "data", self._number(it))) for it in datasets
        }
        with mesh.failing_together():
            self._require_one_vocabulary(is_named=named is not None)
            self.vocab_size = vocab_size or self._infer_vocab_size()
            stops = [validation_start(stream, cfg.val_fraction) for stream in self.streams]
            starts = [self._start_of(dataset, stop) for dataset, stop in zip(datasets, stops, strict=True)]
            weights = _dataset_weights(cfg.weights, datasets, [cursor.per_epoch for cursor in starts])
            self._continue(starts, weights, consumed)
            # Seeded by the source alone, so that runs with different seeds are scored on the same text.
            self._held_out = [
                (self._number(dataset), dataset.stream, windows, weight)
                for dataset, stop, weight in zip(datasets, stops, weights, strict=True)
                if (windows := windows_of(dataset.stream, stop, dataset.stream.num_tokens, cfg.seq_len)).count
            ]
        self._held_out.sort(key=lambda held_out: held_out[0])
        self.train_tokens = sum(stops)
        self.validation_tokens = sum(stream.num_tokens for stream in self.streams) - self.train_tokens
        if mesh.rank == 0 and not is_quiet:
            self._warn_of_notes(stops)

    def _number(self, dataset: Dataset) -> int:
        return self.history.sources[dataset.content_id].number

    def _require_one_vocabulary(self, is_named: bool) -> None:
        shards = {it.stream.name: it.record for it in self.datasets if it.token_file and it.record}
        require_one_tokenizer(shards, self.tokenizer)
        widest = max(self.datasets, key=lambda dataset: dataset.highest_id)
        if self.tokenizer and not is_named and widest.highest_id >= self.tokenizer.vocab_size:
            raise DataError(
                f"{widest.stream.name} holds token id {widest.highest_id}, but the text beside it would be read as "
                "bytes; set data_cfg.tokenizer to the tokenizer that made those ids"
            )

    def _infer_vocab_size(self) -> int:
        if self.tokenizer is not None:
            return self.tokenizer.vocab_size
        for dataset in self.datasets:
            if not (dataset.record or dataset.stream.can_scan_fully):
                raise DataError(
                    f"{dataset.stream.name} is too large to scan for its vocabulary; "
                    "set model_cfg.vocab_size or data_cfg.tokenizer"
                )
        return max(dataset.highest_id for dataset in self.datasets) + 1

    def _start_of(self, dataset: Dataset, stop: int) -> Cursor:
        dataset.stream.require_within(self.vocab_size, dataset.highest_id)
        if not (count := self._epochs[dataset.content_id].whole(self._cfg.seq_len, stop).count):
            raise DataError(f"{dataset.stream.name} has too few tokens to train on; add data or lower val_fraction")
        return Cursor(dataset.content_id, 0, (Cut(self._cfg.seq_len, stop, 0),), count, count)

    def _continue(self, starts: list[Cursor], weights: list[float], consumed: int) -> None:
        """Begins a phase, unless the blend is that of the last one under other names or in another order."""
        phases = self.history.phases
        # Shards that all start together need no group to keep them in step.
        from_the_start = Phase(0, [Group(weight, [start]) for start, weight in zip(starts, weights, strict=True)])
        if not phases or not consumed:
            phases[:] = [from_the_start]
        elif not phases[-1].blends_like(from_the_start):
            reached, groups = self.history.cursors_at(consumed), [Group(0.0, []) for _ in self._cfg.paths]
            for dataset, start, weight in zip(self.datasets, starts, weights, strict=True):
                if cursor := reached.get(start.source):
                    start = self._epochs[start.source].cut_again(cursor, self._cfg.seq_len, start.cuts[0].stop)
                groups[dataset.path].weight += weight
                groups[dataset.path].cursors.append(start)
            for group in groups:  # a new shard joins the epoch that its path is in
                epoch = min((cursor.epoch for cursor in group.cursors if cursor.source in reached), default=0)
                group.cursors = [
                    it if it.source in reached else Cursor(it.source, epoch, it.cuts, it.left, it.per_epoch)
                    for it in group.cursors
                ]
            phases.append(Phase(consumed, groups))

    def _warn_of_notes(self, stops: list[int]) -> None:
        notes = [Notes() for _ in self._cfg.paths]
        for dataset, stop in zip(self.datasets, stops, strict=True):
            stream, windows = dataset.stream, self._epochs[dataset.content_id].whole(self._cfg.seq_len, stop)
            notes[dataset.path].update(dataset.record.notes if dataset.record else {})
            if type(stream) is TokenStream and stream.num_documents == 1 and stream.split_at is None:
                notes[dataset.path][_NO_INDEX] += 1
            if isinstance(windows, WholeDocumentWindows) and len(windows.lengths_cut):
                logger.warning(
                    "%s: %d of %d documents do not fit data_cfg.seq_len=%d, so their later tokens do not see the "
                    "prompt; all would fit %d",
                    *(stream.name, len(windows.lengths_cut), stream.num_documents),
                    *(self._cfg.seq_len, windows.lengths_cut.max() - 1),
                )
        for path, of_path in zip(self._cfg.paths, notes, strict=True):
            warn_of(path, of_path)

    @property
    def stop_ids(self) -> set[int]:
        """The tokens that the data is known to end its documents and responses with."""
        stop_ids: set[int] = set()
        for dataset in self.datasets:
            if dataset.record and dataset.record.stop_ids:
                stop_ids.update(dataset.record.stop_ids)
            elif self.tokenizer:
                stop_ids.add(self.tokenizer.end_id)
        has_unknown_chats = any(it.stream.has_chats and not (it.record and it.record.stop_ids) for it in self.datasets)
        return stop_ids | (usual_stop_ids(self.tokenizer) if self.tokenizer and has_unknown_chats else set())

    def samples(self, start: int, stop: int) -> list[Sample]:
        """Any of the run's samples, past ones too."""
        cursors = self.history.cursors_of(start, stop)
        for cursor in cursors:
            if cursor.source not in self._epochs:
                name = self.history.sources[cursor.source].name
                raise DataError(
                    f"samples {start:,} to {stop:,} come in part from {name}; add it to data_cfg.paths again"
                )
        return [self._epochs[cursor.source].sample_at(cursor) for cursor in cursors]

    def train_batch(self, consumed: int, global_size: int, micro_size: int) -> list[dict[str, Tensor]]:
        """This data rank's micro-batches of the global batch that follows `consumed` samples."""
        share = global_size // self._mesh.dp
        start = consumed + self._mesh.dp_rank * share
        return self._micro_batches(self.samples(start, start + share), micro_size, self.history.phase_of(start).seq_len)

    def validation_batches(self, count: int, global_size: int, micro_size: int) -> list[list[dict[str, Tensor]]]:
        """This data rank's share of up to `count` global batches, with no sequence twice."""
        if not self._held_out:
            return []
        order = Blend([weight for *_, weight in self._held_out]).samples(0, count * global_size)
        chosen = [(self._held_out[dataset], sample) for dataset, sample in order]
        chosen = [(held_out, sample) for held_out, sample in chosen if sample < held_out[2].count]
        batches = []
        for start in range(0, len(chosen), global_size):
            own = chosen[start : start + global_size][self._mesh.dp_rank :: self._mesh.dp]
            samples = [
                Sample(stream, windows.spans(sample, derive_seed(number, 0)))
                for (number, stream, windows, _), sample in own
            ]
            batches.append(self._micro_batches(samples, micro_size, self._cfg.seq_len))
        return batches

    def _micro_batches(self, samples: list[Sample], size: int, seq_len: int) -> list[dict[str, Tensor]]:
        return [micro_batch(samples[at : at + size], seq_len, self.vocab_size) for at in range(0, len(samples), size)]


def _latest_first(history: History) -> list[Source]:
    sources = (
        cursor.source for phase in reversed(history.phases) for group in phase.groups for cursor in group.cursors
    )
    return [history.sources[source] for source in dict.fromkeys(sources)]


def _dataset_weights(weights: list[float] | None, datasets: list[Dataset], sizes: list[int]) -> list[float]:
    """The shards of one path share its weight by their sizes."""
    if weights is None:
        return [float(size) for size in sizes]
    totals: Counter[int] = Counter()
    for dataset, size in zip(datasets, sizes, strict=True):
        totals[dataset.path] += size
    return [weights[it.path] * (size / totals[it.path]) for it, size in zip(datasets, sizes, strict=True)]
