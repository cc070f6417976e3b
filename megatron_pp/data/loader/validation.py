"""Validation sets, which are scored and never trained on: the held-out ends of a blend, and the named sets."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from megatron_pp.config.data import DataConfig
from megatron_pp.data.formats.notes import warn_of
from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.datasets import Dataset, open_datasets, require_one_vocabulary
from megatron_pp.data.loader.loader_state import LoaderState, content_of
from megatron_pp.data.loader.long_chats import check_long_chats, handling_of_long_chats
from megatron_pp.data.loader.sample_order import Blend
from megatron_pp.data.loader.sequence_packing import Sample, micro_batches
from megatron_pp.data.loader.text_groups import parts_of
from megatron_pp.data.loader.windows import AnyWindows, windows_of
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError
from megatron_pp.utils.seeds import derive_seed
from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """The windows that one dataset contributes to a validation set."""

    number: int
    """A number that orders the parts and seeds their shuffles. Runs with different seeds are thus scored on one text.
    """
    stream: TokenStream
    windows: AnyWindows
    weight: float


class ValidationSet:
    """A blend of validation data, whose sequences come in the same order under every layout."""

    def __init__(self, parts: Sequence[Part], seq_len: int, vocab_size: int, mesh: Mesh) -> None:
        self._parts = sorted((part for part in parts if part.windows.count), key=lambda part: part.number)
        self.seq_len = seq_len
        self._vocab_size = vocab_size
        self._mesh = mesh
        self.sequences = sum(part.windows.count for part in self._parts)

    def batches(self, limit: int | None, global_size: int, micro_size: int) -> Iterator[list[dict[str, Tensor]]]:
        """Yields this data-parallel rank's micro-batches of each global batch.

        They cover up to `limit` sequences, or all if it is None. No sequence comes twice.
        """
        chosen = self._chosen(limit)
        while batch := list(itertools.islice(chosen, global_size)):
            samples = [
                Sample(part.stream, part.windows.spans(sample, derive_seed(part.number, 0)))
                for part, sample in batch[self._mesh.dp_rank :: self._mesh.dp]
            ]
            yield micro_batches(samples, micro_size, self.seq_len, self._vocab_size)

    def _chosen(self, limit: int | None) -> Iterator[tuple[Part, int]]:
        if limit is None or not self._parts:
            return ((part, sample) for part in self._parts for sample in range(part.windows.count))
        sizes = [part.windows.count for part in self._parts]
        order = Blend([part.weight for part in self._parts]).samples_within(limit, sizes)
        return ((self._parts[part], sample) for part, sample in order)


def open_validation_set(
    key: str,
    paths: list[str],
    cfg: DataConfig,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    mesh: Mesh,
    trained_on: Sequence[Dataset] = (),
    loader_state: LoaderState | None = None,
) -> ValidationSet:
    """Returns all of `paths` as a validation set, read with `cfg` and cut to its `seq_len`. Every rank must call it.

    `key` is the name of `paths` in messages. Given a run's data-loader state, it refuses a set that the run trains on,
    and records any other set there. A run that an earlier release began gets an empty set in place of the refusal.
    """
    is_strict = loader_state is None or loader_state.is_strict
    handling = handling_of_long_chats(cfg.long_chats, is_strict)
    datasets = open_datasets(replace(cfg, paths=paths), key, tokenizer, [], True, mesh, is_strict)
    with mesh.sync_errors():
        require_one_vocabulary([*trained_on, *datasets], tokenizer)
        parts = []
        for dataset in datasets:
            stream = dataset.stream
            if dataset.was_text and tokenizer is None:
                raise DataError(
                    f"{key}: {stream.name} is text, and the run names no tokenizer to read it with",
                    advice="set data_cfg.tokenizer, or give token files",
                )
            stream.require_within(vocab_size, dataset.highest_id)
            windows = windows_of(stream, 0, stream.num_tokens, cfg.seq_len, handling)
            parts.append(Part(derive_seed(dataset.content_id), stream, windows, windows.count))
        of_streams = [(part.stream, part.windows) for part in parts]
        check_long_chats(of_streams, "data_cfg.seq_len", cfg.seq_len, handling, is_quiet=mesh.rank != 0)
        opened = ValidationSet(parts, cfg.seq_len, vocab_size, mesh)
        if not opened.sequences:
            raise DataError(
                f"{key}: {', '.join(without_credentials(paths))} has too few tokens to score", advice="add data"
            )
        if loader_state and not _record_if_untrained(key, datasets, loader_state, is_quiet=mesh.rank != 0):
            opened = ValidationSet([], cfg.seq_len, vocab_size, mesh)
    if mesh.rank == 0:
        for dataset in datasets:
            warn_of(dataset.stream.name, dataset.record.notes if dataset.record else {})
    return opened


def _record_if_untrained(key: str, datasets: list[Dataset], loader_state: LoaderState, is_quiet: bool) -> bool:
    """Records a set in the data-loader state and returns True, if the weights were never trained on any of it.

    Otherwise it raises DataError, or warns and returns False in a run that an earlier release began.
    """
    loader_state.fill_in_splits()
    names = {content_of(dataset.content_id): dataset.stream.name for dataset in datasets}
    files = [part for dataset in datasets for part in dataset.parts if part.size]
    # A file of the set may also have been trained on under its name, before records were appended.
    name_ids = {name for dataset in datasets for name in dataset.name_ids}
    namesakes = [source for source in loader_state.known_texts() if not name_ids.isdisjoint(source.name_ids)]
    parts = parts_of([part.path for part in files], namesakes)
    names |= {part.file_id: str(part.path) for part in (*files, *parts)}
    for dataset in datasets:
        if dataset.record:
            names |= dict.fromkeys(dataset.record.files, dataset.stream.name)
    if (found := loader_state.find_source(names)) is None:
        loader_state.named_sets = sorted({*loader_state.named_sets, *names})
        return True
    content, source = found
    is_own = any(source is own for own in loader_state.sources.values())
    problem = (
        f"{key}: {names[content]} is {'also trained on' if is_own else 'what checkpoint_cfg.init_from trained on'}"
    )
    problem += f" (in {source.path or source.name}), so its loss would flatter the model"
    if loader_state.is_strict:
        before = ", or take it out of the paths before the run trains on it" if is_own else ""
        raise DataError(problem, advice=f"name other data for validation{before}")
    if not is_quiet:
        logger.warning("%s; this set is not scored", problem)
    return False
