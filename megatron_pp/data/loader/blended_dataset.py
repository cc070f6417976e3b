"""The blended dataset: the datasets of a run, checked, split for validation and mixed by weight.

A run may change its paths, weights and seq_len at a phase or at a resume. Each dataset must then continue where it was,
with no sample repeated or skipped. `Corpus` does this for each phase in turn:

1. It opens the phase's paths and tokenizes any text (datasets.py).
2. It splits each dataset into training and validation tokens (validation_split.py).
3. It cuts the training tokens into windows of seq_len tokens, which are the samples (windows.py).
4. It appends the blend to the data-loader state, with a cursor for each dataset (loader_state.py).

After that, a sample is a pure function of its number in the run. The state tells which dataset supplies it and where
that dataset's cursor is, epochs.py finds the shuffled window, and sequence_packing.py reads it into a micro-batch. No
index of samples is built, and the order does not depend on the layout.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megatron_pp.config.data import DataConfig, template_day
from megatron_pp.data.formats.notes import Notes, warn_of
from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.datasets import Dataset, open_datasets, require_one_vocabulary, split_at_end_tokens
from megatron_pp.data.loader.epochs import Epochs
from megatron_pp.data.loader.loader_state import Cursor, Cut, Group, LoaderState, Phase, Split
from megatron_pp.data.loader.long_chats import check_long_chats, handling_of_long_chats
from megatron_pp.data.loader.sequence_packing import Sample, micro_batches
from megatron_pp.data.loader.validation import Part, ValidationSet
from megatron_pp.data.loader.validation_split import Splitter
from megatron_pp.data.loader.windows import CUT_CHATS, validation_start, windows_of
from megatron_pp.data.tokenize.encoding import ChatFormat, usual_stop_ids
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError

logger = logging.getLogger(__name__)

_NO_INDEX = "a token file has no index, so it is one document; set data_cfg.tokenizer to split it at its end token"
_NOT_SCORED = "a dataset is left out of val_loss, since its end may have been trained on"


class PlannedPhase(NamedTuple):
    """A phase of the run, as the config describes it."""

    first_sample: int
    cfg: DataConfig
    """The data config, with this phase's paths, weights and seq_len."""
    key: str = "data_cfg"
    """The name of that config in messages."""


class OpenPhase(NamedTuple):
    """A phase whose datasets are open. The three lists have one entry for each dataset."""

    planned: PlannedPhase
    datasets: list[Dataset]
    splits: list[Split]
    held_out: list[Part]


class Corpus:
    """The training and validation data of a run. Every rank builds one, and an error on any rank is raised on all.

    `phases` are those that are still to run. The first starts at the number of samples that the run has consumed.
    `loader_state` is the run's data-loader state so far, and the phases are appended to it.
    """

    def __init__(
        self,
        phases: Sequence[PlannedPhase],
        vocab_size: int | None,
        seed: int,
        mesh: Mesh,
        loader_state: LoaderState | None = None,
        is_quiet: bool = False,
    ) -> None:
        self._mesh = mesh
        self.loader_state = loader_state or LoaderState(is_strict=True)
        self._seed = self.loader_state.seed_of_order(seed)
        self._is_quiet = is_quiet or mesh.rank != 0
        self._epochs: dict[str, Epochs] = {}
        date = fix_template_date(self.loader_state, phases[0].cfg, mesh)
        tokenizer_name = phases[0].cfg.tokenizer
        with mesh.sync_errors():
            named_tokenizer = load_tokenizer(tokenizer_name, template_date=date) if tokenizer_name else None
        self.phases: list[OpenPhase] = []
        for planned in phases:
            if not self.phases or planned.cfg.paths != self.phases[-1].planned.cfg.paths:
                datasets = open_datasets(
                    planned.cfg,
                    f"{planned.key}.paths",
                    named_tokenizer,
                    self.loader_state.known_texts(),
                    knows_vocabulary=bool(vocab_size or named_tokenizer),
                    mesh=mesh,
                    is_strict=self.loader_state.is_strict,
                )
            with mesh.sync_errors():
                require_one_vocabulary(datasets, named_tokenizer)  # first, since another tokenizer gives other lengths
                self._check_templates(planned.cfg, datasets, named_tokenizer)
                Splitter(self.loader_state, datasets, planned.cfg, named_tokenizer).enter()
                self.phases.append(self._open_phase(planned, datasets))
        of_all_phases = [dataset for phase in self.phases for dataset in phase.datasets]
        self.datasets = list({dataset.content_id: dataset for dataset in of_all_phases}.values())
        self.streams = [dataset.stream for dataset in self.datasets]
        has_text = any(dataset.was_text for dataset in self.datasets)
        self.tokenizer: Tokenizer | None = named_tokenizer or (ByteTokenizer() if has_text else None)
        if named_tokenizer is None:  # a resume will name this tokenizer, and must see the same documents
            split_at_end_tokens(of_all_phases, self.tokenizer)
        with mesh.sync_errors():
            self._require_one_vocabulary(is_named=named_tokenizer is not None)
            self.vocab_size = vocab_size or self._infer_vocab_size()
            for dataset in self.datasets:
                dataset.stream.require_within(self.vocab_size, dataset.highest_id)
        splits = {
            dataset.content_id: split
            for phase in self.phases
            for dataset, split in zip(phase.datasets, phase.splits, strict=True)
        }
        self.train_tokens = sum(split.stop for split in splits.values())
        self.validation_tokens = sum(
            dataset.stream.num_tokens - splits[dataset.content_id].scored_from for dataset in self.datasets
        )
        if not self._is_quiet:
            self._warn_of_notes()

    def _check_templates(self, cfg: DataConfig, datasets: list[Dataset], tokenizer: Tokenizer | None) -> None:
        """Checks each preprocessed file's chat template against the run's, and logs the warnings."""
        dropping = cfg.record_keys(self.loader_state.is_strict).dropping
        notes: dict[str, Notes] = {}
        for dataset in datasets:
            if tokenizer and dataset.token_file and dataset.record:
                found = dataset.record.notes_on_template(dataset.stream.name, tokenizer, dropping)
                notes.setdefault(cfg.paths[dataset.path], Notes()).update(found)
        if not self._is_quiet:
            for path, path_notes in notes.items():
                warn_of(path, path_notes)

    def _open_phase(self, planned: PlannedPhase, datasets: list[Dataset]) -> OpenPhase:
        """Cuts a phase's datasets into windows, and appends their blend to the data-loader state."""
        cfg = planned.cfg
        sources = self.loader_state.sources
        handling = handling_of_long_chats(cfg.long_chats, self.loader_state.is_strict)
        datasets = self._with_training_tokens(datasets)
        splits = []
        cuts = []
        trained = []
        scored = []
        for dataset in datasets:
            stream = dataset.stream
            source = sources[dataset.content_id]
            assert source.split is not None
            scored_from = min(source.split.scored_from, stream.num_tokens) if cfg.val_fraction else stream.num_tokens
            splits.append(Split(source.split.stop, scored_from))
            cuts.append(Cut(cfg.seq_len, source.split.stop, 0, handling if stream.has_chats else CUT_CHATS))
            epochs = self._epochs.setdefault(dataset.content_id, Epochs(stream, self._seed, source.number))
            trained.append((stream, epochs.whole(cuts[-1])))
            scored.append((stream, windows_of(stream, scored_from, stream.num_tokens, cfg.seq_len, handling)))
        check_long_chats([*trained, *scored], f"{planned.key}.seq_len", cfg.seq_len, handling, self._is_quiet)
        starts = [self._start_of(dataset, cut) for dataset, cut in zip(datasets, cuts, strict=True)]
        weights = _dataset_weights(cfg.weights, datasets, [cursor.per_epoch for cursor in starts])
        self._append_phase(planned, datasets, starts, weights)
        held_out = [
            Part(sources[dataset.content_id].number, stream, windows, weight)
            for dataset, (stream, windows), weight in zip(datasets, scored, weights, strict=True)
        ]
        return OpenPhase(planned, datasets, splits, held_out)

    def _with_training_tokens(self, datasets: list[Dataset]) -> list[Dataset]:
        """Returns the datasets that have tokens to train on, and raises DataError if a whole path has none.

        A dataset may have none because it is a copy of held-out files, or because only those remain of a folder.
        """
        splits = (self.loader_state.sources[dataset.content_id].split for dataset in datasets)
        kept = [dataset for dataset, split in zip(datasets, splits, strict=True) if split and split.stop > 1]
        paths = {dataset.path for dataset in kept}
        if lost := next((dataset for dataset in datasets if dataset.path not in paths), None):
            if self.loader_state.sources[lost.content_id].follows:
                raise DataError(
                    f"all of {lost.stream.name} is held out, as a part of the data that it was first in",
                    advice="take it out of the paths",
                )
            raise _too_few_tokens(lost)
        return kept

    def _require_one_vocabulary(self, is_named: bool) -> None:
        require_one_vocabulary(self.datasets, self.tokenizer)
        widest = max(self.datasets, key=lambda dataset: dataset.highest_id)
        if self.tokenizer and not is_named and widest.highest_id >= self.tokenizer.vocab_size:
            raise DataError(
                f"{widest.stream.name} holds token id {widest.highest_id}, but the text beside it would be read as "
                "bytes",
                advice="set data_cfg.tokenizer to the tokenizer that made those ids",
            )

    def _infer_vocab_size(self) -> int:
        if self.tokenizer is not None:
            return self.tokenizer.vocab_size
        for dataset in self.datasets:
            if not (dataset.record or dataset.stream.can_scan_fully):
                raise DataError(
                    f"{dataset.stream.name} is too large to scan for its vocabulary",
                    advice="set model_cfg.vocab_size or data_cfg.tokenizer",
                )
        return max(
            (dataset.record and dataset.record.vocab_size) or dataset.highest_id + 1 for dataset in self.datasets
        )

    def _start_of(self, dataset: Dataset, cut: Cut) -> Cursor:
        """Returns the cursor at the start of a dataset's first epoch."""
        if not (count := self._epochs[dataset.content_id].whole(cut).count):
            raise _too_few_tokens(dataset)
        return Cursor(dataset.content_id, 0, (cut,), count, count)

    def _append_phase(
        self, planned: PlannedPhase, datasets: list[Dataset], starts: list[Cursor], weights: list[float]
    ) -> None:
        """Appends a phase to the data-loader state, in which each dataset continues from where it was.

        Nothing is appended if the blend equals the last one, apart from the names or the order of its paths.
        """
        phases = self.loader_state.phases
        consumed = planned.first_sample
        # Shards that all start together need no common group to keep them in the same epoch.
        single_groups = [Group(weight, [start]) for start, weight in zip(starts, weights, strict=True)]
        from_the_start = Phase(consumed, single_groups)
        if not phases or consumed == phases[0].first_sample:
            phases[:] = [from_the_start]
        elif not phases[-1].blends_like(from_the_start):
            reached = self.loader_state.cursors_at(consumed)
            groups = [Group(0.0, []) for _ in planned.cfg.paths]
            for dataset, start, weight in zip(datasets, starts, weights, strict=True):
                if cursor := reached.get(start.source):
                    start = self._epochs[start.source].cut_again(cursor, start.cuts[0])
                groups[dataset.path].weight += weight
                groups[dataset.path].cursors.append(start)
            for group in groups:  # a new shard joins the epoch that its path is in
                epoch = min((cursor.epoch for cursor in group.cursors if cursor.source in reached), default=0)
                for index, cursor in enumerate(group.cursors):
                    if cursor.source not in reached:
                        group.cursors[index] = Cursor(cursor.source, epoch, cursor.cuts, cursor.left, cursor.per_epoch)
            phases.append(Phase(consumed, groups))

    def _warn_of_notes(self) -> None:
        """Logs the warnings about each path once, however many phases use it."""
        notes: dict[str, Notes] = {}
        for phase in self.phases:
            cfg = phase.planned.cfg
            new_paths = {path: Notes() for path in cfg.paths if path not in notes}
            for dataset, split in zip(phase.datasets, phase.splits, strict=True):
                stream = dataset.stream
                path_notes = new_paths.get(cfg.paths[dataset.path], Notes())
                path_notes.update(dataset.record.notes if dataset.record else {})
                if type(stream) is TokenStream and stream.num_documents == 1 and stream.split_at is None:
                    path_notes[_NO_INDEX] += 1
                if split.scored_from == stream.num_tokens > validation_start(stream, cfg.val_fraction):
                    path_notes[_NOT_SCORED] += 1
            notes |= new_paths
        for path, path_notes in notes.items():
            warn_of(path, path_notes)

    @property
    def chat_format(self) -> ChatFormat:
        """Returns the tokens that end the data's documents and responses, and the default chat format if it is used."""
        found = ChatFormat()
        for dataset in self.datasets:
            if dataset.record and dataset.record.stop_ids:
                found = found.joined(ChatFormat(frozenset(dataset.record.stop_ids), dataset.record.own_chat_format))
            elif self.tokenizer:
                stop_ids = usual_stop_ids(self.tokenizer) if dataset.stream.has_chats else {self.tokenizer.end_id}
                found = found.joined(ChatFormat(frozenset(stop_ids)))
        return found

    def samples(self, start: int, stop: int) -> list[Sample]:
        """Returns the run's samples `start` to `stop`, which may lie in the past."""
        cursors = self.loader_state.cursors_of(start, stop)
        for cursor in cursors:
            if cursor.source not in self._epochs:
                name = self.loader_state.sources[cursor.source].name
                raise DataError(
                    f"samples {start:,} to {stop:,} come in part from {name}", advice="add it to data_cfg.paths again"
                )
        return [self._epochs[cursor.source].sample_at(cursor) for cursor in cursors]

    def train_batch(self, consumed: int, global_size: int, micro_size: int) -> list[dict[str, Tensor]]:
        """Returns this data-parallel rank's micro-batches of the global batch that follows `consumed` samples."""
        share = self._mesh.share_of(range(consumed, consumed + global_size))
        seq_len = self.loader_state.phase_of(consumed).seq_len
        return micro_batches(self.samples(share.start, share.stop), micro_size, seq_len, self.vocab_size)

    def validation_batches(
        self, count: int, global_size: int, micro_size: int, sample: int = 0
    ) -> list[list[dict[str, Tensor]]]:
        """Returns this data-parallel rank's share of up to `count` global batches of validation data.

        The data is what is held out in the phase that contains the run's sample number `sample`.
        """
        begun = [phase for phase in self.phases if phase.planned.first_sample <= sample]
        phase = begun[-1] if begun else self.phases[0]
        held_out = ValidationSet(phase.held_out, phase.planned.cfg.seq_len, self.vocab_size, self._mesh)
        return list(held_out.batches(count * global_size, global_size, micro_size))


def fix_template_date(loader_state: LoaderState, cfg: DataConfig, mesh: Mesh) -> str:
    """Returns the run's date for chat templates, and records it. It uses rank 0's clock, since nodes' may differ."""
    loader_state.template_date = mesh.broadcast_object(
        template_day(cfg.template_date or loader_state.template_date).isoformat()
    )
    return loader_state.template_date


def _too_few_tokens(dataset: Dataset) -> DataError:
    fix = (
        "add data, lower val_fraction or raise seq_len"
        if dataset.stream.has_chats
        else "add data or lower val_fraction"
    )
    return DataError(f"{dataset.stream.name} has too few tokens to train on", advice=fix)


def _dataset_weights(weights: list[float] | None, datasets: list[Dataset], sizes: list[int]) -> list[float]:
    """Returns the weight of each dataset. The shards of one path share that path's weight by their sizes."""
    if weights is None:
        return [float(size) for size in sizes]
    totals: Counter[int] = Counter()
    for dataset, size in zip(datasets, sizes, strict=True):
        totals[dataset.path] += size
    return [
        weights[dataset.path] * (size / totals[dataset.path]) for dataset, size in zip(datasets, sizes, strict=True)
    ]
