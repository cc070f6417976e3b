"""Decides which end of each dataset is held out, so that nothing is ever both trained on and scored.

A dataset is split once, by the `val_fraction` in force when the run first meets it, and the run's history keeps that
split. A dataset that shares content with one that the run or its parent has had follows that one's split instead:

- With the same tokens, it has the same split.
- With some of the same text files, in whatever way it reads them, it is split at the same record. For that, the first
  dataset of those files keeps its split as places in the files too.
- If a file has other content under its old name, nothing tells where the old records went. That is refused. Where it is
  permitted, or in a parent's data, the dataset is never scored.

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
    """Enters the datasets of one phase into a history, each with its split."""

    def __init__(
        self, history: LoaderState, datasets: Sequence[Dataset], cfg: DataConfig, tokenizer: Tokenizer | None
    ) -> None:
        self._history, self._datasets, self._cfg = history, datasets, cfg
        self._tokenizer = tokenizer or ByteTokenizer()
        self._present = {key for it in datasets for key in (content_of(it.content_id), *it.file_ids)}
        self._by_content: dict[str, list[Source]] = {}
        self._by_file: dict[str, list[Source]] = {}
        self._lost: dict[str, list[tuple[Source, int]]] = {}
        """By a name, the sources and the numbers of their files which had it, and whose content is not here."""
        history.fill_in_splits()
        for content_id, source in history.lineage():
            self._index(content_id, source)
            self._note_lost_files(content_id, source)

    def _index(self, content_id: str, source: Source) -> None:
        self._by_content.setdefault(content_of(content_id), []).append(source)
        for file_id in () if source.follows else source.files:
            self._by_file.setdefault(file_id, []).append(source)

    def _note_lost_files(self, content_id: str, source: Source) -> None:
        """Earlier releases did not record the name of each text file, so there the whole path stands in for it."""
        names = source.name_ids or [source.path or source.name] * len(source.files) or [source.name]
        for number, (name, content) in enumerate(zip(names, source.files or [content_of(content_id)], strict=False)):
            if content not in self._present and content_of(content_id) not in self._present:
                self._lost.setdefault(name, []).append((source, number))

    def enter(self) -> None:
        """Datasets that the run has had come first, since the new ones may have to follow them."""
        sources = self._history.sources
        for dataset in self._datasets:
            for source in self._by_content.get(content_of(dataset.content_id), ()):
                if source.files == dataset.file_ids:
                    self._locate(source, dataset)
        known = {key for key, source in sources.items() if source.split}
        for dataset in sorted(self._datasets, key=lambda it: it.content_id not in known):
            source = sources.get(dataset.content_id) or Source(len(sources), "")
            if not source.name_ids:
                self._split(source, dataset)
            if source.files != dataset.file_ids:  # the same tokens, from other files
                source.places = None
            source.name, source.path = dataset.stream.name, self._cfg.absolute_path(dataset.path)
            source.files, source.sizes = dataset.file_ids, [part.size for part in dataset.parts]
            source.name_ids, source.reading = dataset.name_ids, self._cfg.reading()
            source.made_from = dataset.record.files if dataset.record else []
            source.tokenizer = tokenizing_id(self._tokenizer) if dataset.parts else ""
            self._locate(source, dataset)
            if dataset.content_id not in known:
                sources[dataset.content_id] = source
                self._index(dataset.content_id, source)

    def _split(self, source: Source, dataset: Dataset) -> None:
        """A source of an earlier release has a split already. It trains on as it did, and may be scored on less."""
        usual, end = validation_start(dataset.stream, self._cfg.val_fraction), dataset.stream.num_tokens
        twins = [it for it in self._by_content.get(content_of(dataset.content_id), ()) if it is not source]
        sharing = {id(it): it for file_id in dataset.ids_with_content for it in self._by_file.get(file_id, ())}
        others = [it for it in sharing.values() if it is not source and not any(it is twin for twin in twins)]
        bounds = [it.split for it in twins if it.split] + [self._carried(it, dataset) for it in others]
        if source.split is None:
            source.follows = bool(others) and all(twin.follows for twin in twins)
        elif len(set(dataset.ids_with_content)) < len(dataset.ids_with_content):  # it has copies of its own files
            bounds.append(self._carried(source, dataset))
        if not others and not twins:
            bounds += self._bounds_of_lost_files(source, dataset, usual)
        known = [it for it in bounds if it]
        stop = source.split.stop if source.split else min((it.stop for it in known), default=usual)
        scored_from = max([stop, *(it.scored_from if it else end for it in bounds)])
        split = Split(stop, max(scored_from, source.split.scored_from if source.split else 0))
        if split != source.split:
            source.split, source.places = split, None

    def _bounds_of_lost_files(self, source: Source, dataset: Dataset, usual: int) -> Iterator[Split | None]:
        """Yields None for each earlier file that `dataset` has taken the place of."""
        names = [*dataset.name_ids, self._cfg.absolute_path(dataset.path)] if dataset.parts else dataset.name_ids
        for name in dict.fromkeys([*names, dataset.stream.name]):
            for old, number in self._lost.get(name, ()):
                assert old.split is not None
                if dataset.is_builtin and old.split.stop == usual:  # the same text, with another end token
                    yield old.split
                    continue
                is_own = any(old is it for it in self._history.sources.values())
                if is_own and source.split is None and not self._cfg.allow_changed_data:
                    raise _changed(dataset, name)
                if source.split is None:
                    _forget(old, number)
                yield None

    def _locate(self, source: Source, dataset: Dataset) -> None:
        """Gives the first source of some text files its split as places in them, if it has none yet."""
        if source.split and source.files and source.places is None and not source.follows:
            counts = _Counts(dataset, self._cfg, self._tokenizer)
            source.places = counts.place_of(source.split.stop), counts.place_of(source.split.scored_from)

    def _carried(self, old: Source, dataset: Dataset) -> Split | None:
        """Returns the bounds that `old` puts on a dataset with some of its files. None if they cannot be known."""
        assert old.split is not None
        old_cfg = replace(DataConfig(**old.reading), cache_dir=self._cfg.cache_dir)  # type: ignore[arg-type]
        parts = {part.file_id: part for part in dataset.parts}
        if old.places is None and parts.keys() >= set(old.files):  # a source of an earlier release, read in another way
            old_parts = [parts[file_id] for file_id in old.files]
            again = tokenized(old.name, old_parts, 0, old_cfg, self._tokenizer, is_strict=False)
            is_same = any(old is it for it in self._by_content.get(again.stream.content_id(), ()))
            if is_same or old.split.stop == validation_start(again.stream, self._cfg.val_fraction):
                counts = _Counts(again, old_cfg, self._tokenizer)
                old.places = counts.place_of(old.split.stop), counts.place_of(old.split.scored_from)
        if old.places is None:
            return None
        counts, (stop, scored_from) = _Counts(dataset, self._cfg, self._tokenizer), old.places
        # Each file that both have, by its number here and there. A file may be in either more than once.
        numbers_there: dict[str, list[int]] = {}
        for number, file_id in enumerate(old.files):
            numbers_there.setdefault(file_id, []).append(number)
        shared = [(n, numbers_there[it.file_id]) for n, it in enumerate(dataset.parts) if it.file_id in numbers_there]
        shared = [(here, there) for here, there in shared if dataset.parts[here].size]
        low: int | None = dataset.stream.num_tokens
        high: int | None = 0
        if held_out := [(here, there[-1]) for here, there in shared if there[-1] >= stop.file]:
            here, there = held_out[0]
            low = counts.token_at(here, stop, old_cfg, False) if there == stop.file else counts.first_token(here)
        if trained := [(here, there[0]) for here, there in shared if there[0] <= scored_from.file]:
            here, there = trained[-1]
            is_inside = there == scored_from.file
            high = counts.token_at(here, scored_from, old_cfg, True) if is_inside else counts.first_token(here + 1)
        return None if low is None or high is None else Split(low, high)


def _forget(old: Source, number: int) -> None:
    """A file of `old` has other content now. If it had held-out records, those may be trained on from here."""
    assert old.split is not None
    if old.places is None or number >= old.places[1].file:
        old.split = Split(old.split.stop, sys.maxsize)
        old.places = old.places and (old.places[0], Place(len(old.files)))
    old.name_ids = old.name_ids or ["-"] * max(1, len(old.files))
    old.name_ids[number] = "-"


def _changed(dataset: Dataset, name: str) -> DataError:
    files = (part.path for part, name_id in zip(dataset.parts, dataset.name_ids, strict=False) if name_id == name)
    return DataError(
        f"{next(files, dataset.stream.name)} is not what it was earlier in the run, so its epoch would start again, "
        "and its trained and held-out records cannot be told apart",
        advice="restore it and put new records into a new file, "
        f"or set {ALLOW_CHANGES}=true to train on it from its start and leave it out of val_loss",
    )


class _Counts:
    """Converts between a text dataset's tokens and places in its files. It reads only its last files if it can."""

    def __init__(self, dataset: Dataset, cfg: DataConfig, tokenizer: Tokenizer) -> None:
        self._stream, self._parts, self._cfg, self._tokenizer = dataset.stream, dataset.parts, cfg, tokenizer
        self._first_documents = {0: 0, len(self._parts): dataset.stream.num_documents}

    def _ends(self, file: int, cfg: DataConfig, tokenizer: Tokenizer) -> np.ndarray:
        """Returns how many of a file's documents come before each of its records, and then how many it has."""
        keys = tokenizer.with_template_variables(cfg.record_keys(is_strict=False))  # counting refuses nothing
        counts = documents_per_record(self._parts[file], keys, tokenizer, cache_folder(self._cfg))
        return np.append(0, counts.cumsum(dtype=np.int64))

    def _first_document(self, file: int) -> int:
        known = self._first_documents
        for number in range(next(it for it in itertools.count(file) if it in known) - 1, file - 1, -1):
            known[number] = known[number + 1] - int(self._ends(number, self._cfg, self._tokenizer)[-1])
        return known[file]

    def first_token(self, file: int) -> int:
        return self._stream.document_start(self._first_document(file))

    def place_of(self, token: int) -> Place:
        if token >= self._stream.num_tokens:
            return Place(len(self._parts))
        document = self._stream.document_at(token)
        file = next(it for it in reversed(range(len(self._parts))) if self._first_document(it) <= document)
        first, (start, stop) = self._first_document(file), self._stream.document_starts(document, document + 2).tolist()
        return Place(file, document - first, self._first_document(file + 1) - first, token - start, stop - start)

    def token_at(self, file: int, place: Place, old_cfg: DataConfig, rounds_up: bool) -> int | None:
        """Returns where a place that was found under `old_cfg` is in one of these files. None if nothing tells.

        Where it lies inside a record that has other tokens now, `rounds_up` says to which side it errs.
        """
        ends = self._ends(file, self._cfg, self._tokenizer)
        # A chat template decides how many documents a chat becomes. The file was read with this one, or with none.
        candidates = (self._ends(file, old_cfg, tokenizer) for tokenizer in (self._tokenizer, ByteTokenizer()))
        old_ends = next((it for it in candidates if it[-1] == place.documents and len(it) == len(ends)), None)
        if old_ends is None:
            return None
        record, first = int(old_ends.searchsorted(place.document, side="right")) - 1, self._first_document(file)
        start, stop = (self._stream.document_start(first + int(it)) for it in ends[record : record + 2])
        if old_ends[record] == place.document and not place.offset:
            return start
        if old_ends[record + 1] - old_ends[record] > 1 or self._stream.has_chats:
            return stop if rounds_up else start
        error = abs(stop - start - place.length)
        return min(stop, start + place.offset + error) if rounds_up else min(stop, start + max(0, place.offset - error))
