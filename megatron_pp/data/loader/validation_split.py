"""The train/validation split: decides which end of each dataset is held out, so that no token is in both.

A dataset is split once, by the `val_fraction` in force when the run first meets it, and the data-loader state keeps
that split. But data may come back in another form: renamed, copied, regrouped, tokenized in another way, or in a run
that starts from this one (`init_from`). Splitting it afresh would leak training data into val_loss. So a dataset that
shares content with an earlier one follows that one's split:

- If it has the same tokens, it gets the same split.
- If it has some of the same text files, however it reads them, it is split at the same record. To allow that, the first
  dataset of those files also stores its split as locations in the files (`Place`), which `_PlaceFinder` converts to
  tokens and back.
- If a file has other content under its old name, nothing tells where the old records went. That is refused. Where it is
  allowed, or in the data of `init_from`, the dataset is never scored.

Each such relation is a bound on the split, and the tightest bounds win. Tokens between them are not used at all.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from megatron_pp.config.data import ALLOW_CHANGES, DataConfig
from megatron_pp.data.formats.url_store import cache_folder
from megatron_pp.data.loader.datasets import Dataset, tokenized
from megatron_pp.data.loader.loader_state import LoaderState, Place, Source, Split, content_of
from megatron_pp.data.loader.record_counts import documents_per_record
from megatron_pp.data.loader.windows import validation_start
from megatron_pp.data.tokenize.token_cache import tokenizing_id
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, Tokenizer
from megatron_pp.errors import DataError


class Splitter:
    """Adds the datasets of one phase to the data-loader state, each with its validation split."""

    def __init__(
        self, loader_state: LoaderState, datasets: Sequence[Dataset], cfg: DataConfig, tokenizer: Tokenizer | None
    ) -> None:
        self._loader_state = loader_state
        self._datasets = datasets
        self._cfg = cfg
        self._tokenizer = tokenizer or ByteTokenizer()
        self._present = {key for dataset in datasets for key in (content_of(dataset.content_id), *dataset.file_ids)}
        self._by_content: dict[str, list[Source]] = {}
        self._by_file: dict[str, list[Source]] = {}
        self._lost: dict[str, list[tuple[Source, int]]] = {}
        """For each name, the earlier files of that name whose content is gone, as a source and an index in it."""
        loader_state.fill_in_splits()
        for content_id, source in loader_state.lineage():
            self._index(content_id, source)
            self._note_lost_files(content_id, source)

    def _index(self, content_id: str, source: Source) -> None:
        self._by_content.setdefault(content_of(content_id), []).append(source)
        if not source.follows:
            for file_id in source.files:
                self._by_file.setdefault(file_id, []).append(source)

    def _note_lost_files(self, content_id: str, source: Source) -> None:
        """Records which of a source's files are in none of this phase's datasets.

        Earlier releases did not store the name of each text file, so for their sources the whole path stands in for it.
        """
        names = source.name_ids or [source.path or source.name] * len(source.files) or [source.name]
        for number, (name, content) in enumerate(zip(names, source.files or [content_of(content_id)], strict=False)):
            if content not in self._present and content_of(content_id) not in self._present:
                self._lost.setdefault(name, []).append((source, number))

    def enter(self) -> None:
        """Adds or updates each dataset's source. Known datasets come first, since new ones may follow their splits."""
        sources = self._loader_state.sources
        for dataset in self._datasets:
            for source in self._by_content.get(content_of(dataset.content_id), ()):
                if source.files == dataset.file_ids:
                    self._locate(source, dataset)
        known = {key for key, source in sources.items() if source.split}
        for dataset in sorted(self._datasets, key=lambda dataset: dataset.content_id not in known):
            source = sources.get(dataset.content_id) or Source(len(sources), "")
            if not source.name_ids:
                self._split(source, dataset)
            if source.files != dataset.file_ids:  # the same tokens, from other files
                source.places = None
            source.name = dataset.stream.name
            source.path = self._cfg.absolute_path(dataset.path)
            source.files = dataset.file_ids
            source.sizes = [part.size for part in dataset.parts]
            source.name_ids = dataset.name_ids
            source.reading = self._cfg.reading()
            source.made_from = dataset.record.files if dataset.record else []
            source.tokenizer = tokenizing_id(self._tokenizer) if dataset.parts else ""
            self._locate(source, dataset)
            if dataset.content_id not in known:
                sources[dataset.content_id] = source
                self._index(dataset.content_id, source)

    def _split(self, source: Source, dataset: Dataset) -> None:
        """Sets `source.split` within the bounds that earlier sources with the same content put on it.

        A source of an earlier release has a split already. It keeps its training tokens, but may be scored on fewer.
        """
        usual = validation_start(dataset.stream, self._cfg.val_fraction)
        same_content = self._by_content.get(content_of(dataset.content_id), ())
        same_tokens = [old for old in same_content if old is not source]
        sharing = {id(old): old for file_id in dataset.ids_with_content for old in self._by_file.get(file_id, ())}
        same_files = [
            old for old in sharing.values() if old is not source and not any(old is same for same in same_tokens)
        ]
        # A bound of None means that any of the tokens may have been trained on.
        bounds: list[Split | None] = [old.split for old in same_tokens if old.split]
        bounds += [self._bounds_from(old, dataset) for old in same_files]
        if source.split is None:
            source.follows = bool(same_files) and all(old.follows for old in same_tokens)
        elif len(set(dataset.ids_with_content)) < len(dataset.ids_with_content):  # it has copies of its own files
            bounds.append(self._bounds_from(source, dataset))
        if not same_files and not same_tokens:
            bounds += self._bounds_of_lost_files(source, dataset, usual)
        stop = source.split.stop if source.split else min((bound.stop for bound in bounds if bound), default=usual)
        scored_from = max([stop, *(bound.scored_from if bound else dataset.stream.num_tokens for bound in bounds)])
        split = Split(stop, max(scored_from, source.split.scored_from if source.split else 0))
        if split != source.split:
            source.split = split
            source.places = None

    def _bounds_of_lost_files(self, source: Source, dataset: Dataset, usual: int) -> Iterator[Split | None]:
        """Yields a bound, usually None, for each earlier file whose name `dataset` now has with other content."""
        names = [*dataset.name_ids, self._cfg.absolute_path(dataset.path)] if dataset.parts else dataset.name_ids
        for name in dict.fromkeys([*names, dataset.stream.name]):
            for old, number in self._lost.get(name, ()):
                assert old.split is not None
                if dataset.is_builtin and old.split.stop == usual:  # the same text, with another end token
                    yield old.split
                    continue
                is_own = any(old is own for own in self._loader_state.sources.values())
                if is_own and source.split is None and not self._cfg.allow_changed_data:
                    raise _changed_data_error(dataset, name)
                if source.split is None:
                    _mark_replaced(old, number)
                yield None

    def _locate(self, source: Source, dataset: Dataset) -> None:
        """Stores a source's split as places in its text files, if it is their first source and has no places yet."""
        if source.split and source.files and source.places is None and not source.follows:
            finder = _PlaceFinder(dataset, self._cfg, self._tokenizer)
            source.places = finder.place_of(source.split.stop), finder.place_of(source.split.scored_from)

    def _bounds_from(self, old: Source, dataset: Dataset) -> Split | None:
        """Returns the bounds that `old` puts on a dataset with some of its files, or None if they cannot be known."""
        assert old.split is not None
        old_cfg = replace(DataConfig(**old.reading), cache_dir=self._cfg.cache_dir)  # type: ignore[arg-type]
        parts = {part.file_id: part for part in dataset.parts}
        if old.places is None and parts.keys() >= set(old.files):
            # This source of an earlier release was read in another way. Tokenize it that way again to find its places.
            old_parts = [parts[file_id] for file_id in old.files]
            again = tokenized(old.name, old_parts, 0, old_cfg, self._tokenizer, is_strict=False)
            is_same = any(old is source for source in self._by_content.get(again.stream.content_id(), ()))
            if is_same or old.split.stop == validation_start(again.stream, self._cfg.val_fraction):
                finder = _PlaceFinder(again, old_cfg, self._tokenizer)
                old.places = finder.place_of(old.split.stop), finder.place_of(old.split.scored_from)
        if old.places is None:
            return None
        finder = _PlaceFinder(dataset, self._cfg, self._tokenizer)
        stop, scored_from = old.places
        # A file that both have is number `here` in `dataset` and `there` in `old`. It may be in either more than once.
        numbers_there: dict[str, list[int]] = {}
        for number, file_id in enumerate(old.files):
            numbers_there.setdefault(file_id, []).append(number)
        shared = [
            (here, numbers_there[part.file_id])
            for here, part in enumerate(dataset.parts)
            if part.size and part.file_id in numbers_there
        ]
        # Training stops at the first token that `old` held out, and scoring starts after the last that it trained on.
        low: int | None = dataset.stream.num_tokens
        high: int | None = 0
        if held_out := [(here, there[-1]) for here, there in shared if there[-1] >= stop.file]:
            here, there = held_out[0]
            if there == stop.file:
                low = finder.token_at(here, stop, old_cfg, rounds_up=False)
            else:
                low = finder.first_token(here)
        if trained := [(here, there[0]) for here, there in shared if there[0] <= scored_from.file]:
            here, there = trained[-1]
            if there == scored_from.file:
                high = finder.token_at(here, scored_from, old_cfg, rounds_up=True)
            else:
                high = finder.first_token(here + 1)
        return None if low is None or high is None else Split(low, high)


def _mark_replaced(old: Source, number: int) -> None:
    """Marks file `number` of `old` as replaced.

    If it had held-out records, those may be trained on from now on, so `old` is no longer scored.
    """
    assert old.split is not None
    if old.places is None or number >= old.places[1].file:
        old.split = Split(old.split.stop, sys.maxsize)
        old.places = old.places and (old.places[0], Place(len(old.files)))
    old.name_ids = old.name_ids or ["-"] * max(1, len(old.files))
    old.name_ids[number] = "-"


def _changed_data_error(dataset: Dataset, name: str) -> DataError:
    files = (part.path for part, name_id in zip(dataset.parts, dataset.name_ids, strict=False) if name_id == name)
    return DataError(
        f"{next(files, dataset.stream.name)} is not what it was earlier in the run, so its epoch would start again, "
        "and its trained and held-out records cannot be told apart",
        advice="restore it and put new records into a new file, "
        f"or set {ALLOW_CHANGES}=true to train on it from its start and leave it out of val_loss",
    )


class _PlaceFinder:
    """Converts between a text dataset's tokens and places in its files. It reads only its last files if it can."""

    def __init__(self, dataset: Dataset, cfg: DataConfig, tokenizer: Tokenizer) -> None:
        self._stream = dataset.stream
        self._parts = dataset.parts
        self._cfg = cfg
        self._tokenizer = tokenizer
        self._first_documents = {0: 0, len(self._parts): dataset.stream.num_documents}

    def _ends(self, file: int, cfg: DataConfig, tokenizer: Tokenizer) -> np.ndarray:
        """Returns how many of a file's documents come before each of its records, and then how many it has."""
        keys = tokenizer.with_template_variables(cfg.record_keys(is_strict=False))  # counting refuses nothing
        counts = documents_per_record(self._parts[file], keys, tokenizer, cache_folder(self._cfg))
        return np.append(0, counts.cumsum(dtype=np.int64))

    def _first_document(self, file: int) -> int:
        """Returns the number of a file's first document, counting back from the next file for which it is known."""
        known = self._first_documents
        next_known = next(later for later in itertools.count(file) if later in known)
        for number in reversed(range(file, next_known)):
            known[number] = known[number + 1] - int(self._ends(number, self._cfg, self._tokenizer)[-1])
        return known[file]

    def first_token(self, file: int) -> int:
        return self._stream.document_start(self._first_document(file))

    def place_of(self, token: int) -> Place:
        if token >= self._stream.num_tokens:
            return Place(len(self._parts))
        document = self._stream.document_at(token)
        file = next(file for file in reversed(range(len(self._parts))) if self._first_document(file) <= document)
        first = self._first_document(file)
        start, stop = self._stream.document_starts(document, document + 2).tolist()
        documents = self._first_document(file + 1) - first
        return Place(file, document - first, documents, offset=token - start, length=stop - start)

    def token_at(self, file: int, place: Place, old_cfg: DataConfig, rounds_up: bool) -> int | None:
        """Returns the token in one of these files at a place that was found under `old_cfg`, or None if it is unknown.

        If the place lies inside a record that has other tokens now, `rounds_up` says to which side the result errs.
        """
        ends = self._ends(file, self._cfg, self._tokenizer)
        # A chat template decides how many documents a chat becomes. The file was read with this one, or with none.
        candidates = (self._ends(file, old_cfg, tokenizer) for tokenizer in (self._tokenizer, ByteTokenizer()))
        old_ends = next(
            (found for found in candidates if found[-1] == place.documents and len(found) == len(ends)), None
        )
        if old_ends is None:
            return None
        record = int(old_ends.searchsorted(place.document, side="right")) - 1
        first = self._first_document(file)
        start, stop = (self._stream.document_start(first + int(end)) for end in ends[record : record + 2])
        if old_ends[record] == place.document and not place.offset:
            return start
        if old_ends[record + 1] - old_ends[record] > 1 or self._stream.has_chats:
            return stop if rounds_up else start
        error = abs(stop - start - place.length)
        return min(stop, start + place.offset + error) if rounds_up else min(stop, start + max(0, place.offset - error))
