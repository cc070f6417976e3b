"""Data that is scored and never trained on: the held-out ends of a blend, and named sets."""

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
    """What one dataset gives to a validation set."""

    number: int
    """It orders the parts and seeds their shuffles, so that runs with different seeds are scored on the same text."""
    stream: TokenStream
    windows: AnyWindows
    weight: float


class ValidationSet:
    """Its sequences always come in the same order, whatever the layout."""

    def __init__(self, parts: Sequence[Part], seq_len: int, vocab_size: int, mesh: Mesh) -> None:
        self._parts = sorted((part for part in parts if part.windows.count), key=lambda part: part.number)
        self.seq_len, self._vocab_size, self._mesh = seq_len, vocab_size, mesh
        self.sequences = sum(part.windows.count for part in self._parts)

    def batches(self, limit: int | None, global_size: int, micro_size: int) -> Iterator[list[dict[str, Tensor]]]:
        """This data rank's micro-batches of each global batch, over up to `limit` sequences or all, and none twice."""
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
    history: LoaderState | None = None,
) -> ValidationSet:
    """All of `paths`, which `key` names, read as `cfg` says and cut to its `seq_len`. Every rank calls it.

    With the `history` of a run, a set that the run trains on is refused, and any other is entered there. A run of an
    earlier release gets an empty set in place of that refusal.
    """
    is_strict = history is None or history.is_strict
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
        if history and not _enter_if_untrained(key, datasets, history, is_quiet=mesh.rank != 0):
            opened = ValidationSet([], cfg.seq_len, vocab_size, mesh)
    for dataset in datasets if mesh.rank == 0 else ():
        warn_of(dataset.stream.name, dataset.record.notes if dataset.record else {})
    return opened


def _enter_if_untrained(key: str, datasets: list[Dataset], history: LoaderState, is_quiet: bool) -> bool:
    """Returns whether the set may be scored."""
    history.fill_in_splits()
    names = {content_of(it.content_id): it.stream.name for it in datasets}
    files = [part for it in datasets for part in it.parts if part.size]
    # A file of the set may also have been trained on under its name, before records were appended.
    name_ids = {name for it in datasets for name in it.name_ids}
    namesakes = [it for it in history.known_texts() if not name_ids.isdisjoint(it.name_ids)]
    parts = parts_of([part.path for part in files], namesakes)
    names |= {part.file_id: str(part.path) for part in (*files, *parts)}
    names |= {file_id: it.stream.name for it in datasets if it.record for file_id in it.record.files}
    if (found := history.find_source(names)) is None:
        history.named_sets = sorted({*history.named_sets, *names})
        return True
    content, source = found
    is_own = any(source is it for it in history.sources.values())
    fault = f"{key}: {names[content]} is {'also trained on' if is_own else 'what checkpoint_cfg.init_from trained on'}"
    fault += f" (in {source.path or source.name}), so its loss would flatter the model"
    if history.is_strict:
        before = ", or take it out of the paths before the run trains on it" if is_own else ""
        raise DataError(f"{fault}", advice=f"name other data for validation{before}")
    if not is_quiet:
        logger.warning("%s; this set is not scored", fault)
    return False
