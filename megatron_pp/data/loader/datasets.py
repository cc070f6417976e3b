"""Opens the paths of a run as datasets: finds their files, tokenizes text, and identifies each by its content."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from megatron_pp.config.data import BUILTIN_CORPUS, DataConfig
from megatron_pp.data.formats.indexed_dataset import RECORD_SUFFIX, IndexedStream
from megatron_pp.data.formats.token_files import open_token_file
from megatron_pp.data.formats.token_stream import BUDGET_OF_AN_ID, FULL_SCAN_TOKENS, TokenStream
from megatron_pp.data.formats.url_path import DataPath, UrlPath
from megatron_pp.data.formats.url_store import Stores, cache_folder
from megatron_pp.data.loader import loader_state
from megatron_pp.data.loader.text_groups import FilePart, grouped, name_id, parts_of
from megatron_pp.data.loader.windows import validation_start
from megatron_pp.data.readers.documents import read_documents, read_source_code, standard_library_files
from megatron_pp.data.readers.sources import Source, find_anywhere
from megatron_pp.data.tokenize.token_cache import Texts, cached_tokens
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, Tokenizer
from megatron_pp.data.tokenize.tokenizer_record import TokenizerRecord, require_one_tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError, DataInStoreError, StoreDownError
from megatron_pp.utils.background import concurrently, one_by_one
from megatron_pp.utils.urls import is_url, without_credentials

logger = logging.getLogger(__name__)

_URL_SCAN_TOKENS = 1 << 24
"""The most tokens that are downloaded, from all of a list's URLs together, only to find the vocabulary size."""


@dataclass
class Dataset:
    """One token file (a shard), or a group of text files that are tokenized together."""

    stream: TokenStream
    path: int
    """The index in `data_cfg.paths` of the path that it belongs to."""
    record: TokenizerRecord | None = None
    parts: list[FilePart] = field(default_factory=list)
    """Its text files. The built-in corpus lists none."""
    token_file: DataPath | None = None
    content_id: str = ""
    highest_id: int = 0

    @property
    def file_ids(self) -> list[str]:
        return [part.file_id for part in self.parts]

    @property
    def ids_with_content(self) -> list[str]:
        """Returns the ids of its files that are not empty."""
        return [part.file_id for part in self.parts if part.size]

    @property
    def name_ids(self) -> list[str]:
        """Returns a digest of each of its files' names."""
        return [name_id(part.path) for part in self.parts] or [name_id(self.token_file or BUILTIN_CORPUS)]

    @property
    def is_builtin(self) -> bool:
        return self.token_file is None and not self.parts

    @property
    def was_text(self) -> bool:
        return self.token_file is None and self.record is not None and self.record.tokenizer is not None


def open_datasets(
    cfg: DataConfig,
    key: str,
    tokenizer: Tokenizer | None,
    known_texts: Sequence[loader_state.Source],
    knows_vocabulary: bool,
    mesh: Mesh,
    is_strict: bool = True,
) -> list[Dataset]:
    """Returns the datasets under `cfg.paths`, in the order of the paths. Every rank must call it.

    Text is read as bytes if there is no tokenizer. Files that formed one of `known_texts` stay one dataset. `key` is
    the name of `cfg.paths` in messages. Unless `is_strict`, a folder that mixes splits or file types is read too, and a
    chat template may drop any part of a chat.
    """
    with mesh.sync_errors():
        map_over = concurrently if any(map(is_url, cfg.paths)) else one_by_one
        sources = map_over(functools.partial(_find_path, stores=Stores(cfg, key)), cfg.paths)
        _check_folders(sources, key, is_strict, mesh)
        datasets = map_over(lambda shard: _open_shard(shard, cfg), list(_shards(sources)))
        for number, (path, source) in enumerate(zip(cfg.paths, sources, strict=True)):
            if source.passed_over and mesh.rank == 0:
                logger.warning("%s: %s", without_credentials(path), source.passed_over_warning())
            if source.files:
                reader = tokenizer or ByteTokenizer()
                datasets += _open_texts(source.files, number, cfg, reader, known_texts, datasets, is_strict)
        datasets.sort(key=lambda dataset: dataset.path)
        remote_streams = [dataset.stream for dataset in datasets if dataset.stream.is_remote]
        _limit_scans_of_urls(remote_streams, knows_vocabulary)
        # The ranks share out the scan for the highest token id. If the vocabulary is known, that scan is only an early
        # warning, so all of a rank's shards share one budget.
        own = range(mesh.rank, len(datasets), mesh.world_size)
        budget = FULL_SCAN_TOKENS // max(1, len(own) if knows_vocabulary else 1)
        facts = dict(zip(own, map_over(lambda index: _inspect(datasets[index], budget), own), strict=True))
        sizes = _sizes(datasets, len(cfg.paths))
    first_sizes = mesh.broadcast_object(sizes)
    with mesh.sync_errors():
        for path, first, ours in zip(without_credentials(cfg.paths), first_sizes, sizes, strict=True):
            if first != ours:
                raise DataError(
                    f"{key}: {path} has {first[0]:,} tokens on rank 0 and {ours[0]:,} on rank {mesh.rank}, or other "
                    "shards",
                    advice="give every node the same files",
                )
    for found in mesh.gather(facts):
        for index, (content_id, highest_id, record) in found.items():
            dataset = datasets[index]
            dataset.content_id = content_id
            dataset.highest_id = highest_id
            dataset.record = record
    _number_duplicates(datasets, mesh)
    split_at_end_tokens(datasets, tokenizer)
    return datasets


def _check_folders(sources: list[Source], key: str, is_strict: bool, mesh: Mesh) -> None:
    """Raises DataError for a folder that should not be read as one dataset, or only warns unless `is_strict`."""
    for fault in filter(None, (source.fault for source in sources)):
        fault = DataError(f"{key}: {fault.problem}", advice=fault.advice)
        if is_strict:
            raise fault
        if mesh.rank == 0:
            logger.warning("%s (this run began with an earlier release, and goes on as it did)", fault)


def _open_texts(
    files: list[Path],
    number: int,
    cfg: DataConfig,
    tokenizer: Tokenizer,
    known_texts: Sequence[loader_state.Source],
    opened: list[Dataset],
    is_strict: bool,
) -> list[Dataset]:
    """Tokenizes the `files` of one path. Files that form a dataset in `known_texts` or `opened` stay one dataset."""
    path = cfg.paths[number]
    if path == BUILTIN_CORPUS:
        stream, record = cached_tokens(Texts(path, files, [], read_source_code, ""), tokenizer, cache_folder(cfg))
        return [Dataset(stream, number, record)]
    absolute_path = cfg.absolute_path(number)
    known = [source.files for source in sorted(known_texts, key=lambda source: source.path != absolute_path)]
    known += [dataset.file_ids for dataset in opened if dataset.parts]
    groups = grouped(parts_of(files, known_texts), known)
    names = [path] if len(groups) == 1 else map(_name_of, groups)
    return [
        tokenized(name, parts, number, cfg, tokenizer, is_strict) for name, parts in zip(names, groups, strict=True)
    ]


def split_at_end_tokens(datasets: Iterable[Dataset], tokenizer: Tokenizer | None) -> None:
    """Makes the token files that have no index split into documents at the tokenizer's end token."""
    for dataset in datasets:
        if type(dataset.stream) is TokenStream and tokenizer is not None:
            dataset.stream.split_at = tokenizer.end_id


def require_one_vocabulary(datasets: Iterable[Dataset], tokenizer: Tokenizer | None) -> None:
    """Raises DataError if the token files record different tokenizers, or one that differs from `tokenizer`."""
    records = {dataset.stream.name: dataset.record for dataset in datasets if dataset.token_file and dataset.record}
    require_one_tokenizer(records, tokenizer)


def find_path(name: str, key: str) -> Source:
    """Returns the files under a path, or raises DataError.

    It opens no data, and does not retry a store that is down.
    """
    try:
        return _find_path(name, Stores(DataConfig(), key, retries=False))
    except StoreDownError as error:
        raise DataError(error.problem, advice=error.advice) from error


def _find_path(name: str, stores: Stores) -> Source:
    if name == BUILTIN_CORPUS:
        return Source([], standard_library_files(), [])
    try:
        return find_anywhere(name, stores)
    except DataInStoreError:  # it names the key already
        raise
    except DataError as error:
        raise DataError(f"{stores.key}: {error.problem}", advice=error.advice) from error.__cause__


class _Shard(NamedTuple):
    file: DataPath
    path: int
    """The index of its path in `data_cfg.paths`."""
    is_beside_pairs: bool
    """Whether that path has any of Megatron's .bin and .idx pairs."""


def _shards(sources: list[Source]) -> Iterator[_Shard]:
    for path, source in enumerate(sources):
        has_pairs = any(file.suffix == ".bin" and file.with_suffix(".idx").exists() for file in source.token_files)
        yield from (_Shard(file, path, has_pairs) for file in source.token_files)


def _open_shard(shard: _Shard, cfg: DataConfig) -> Dataset:
    stream = open_token_file(shard.file, cfg.token_dtype, shard.is_beside_pairs)
    if isinstance(shard.file, UrlPath):
        # This fills the cache concurrently. `Corpus` will ask the same of one shard after another.
        validation_start(stream, cfg.val_fraction)
    return Dataset(stream, shard.path, token_file=shard.file)


def _limit_scans_of_urls(streams: list[TokenStream], knows_vocabulary: bool) -> None:
    """Limits the scan for the highest id, which is a download, unless the data is small and its vocabulary unknown."""
    if knows_vocabulary or sum(stream.num_tokens for stream in streams) > _URL_SCAN_TOKENS:
        for stream in streams:
            stream.scan_limit = BUDGET_OF_AN_ID


def tokenized(
    name: str, parts: list[FilePart], path: int, cfg: DataConfig, tokenizer: Tokenizer, is_strict: bool = True
) -> Dataset:
    """Returns the dataset of some text files, from the cache if it is there. It has no content id yet."""
    keys = tokenizer.with_template_variables(cfg.record_keys(is_strict))
    cache_dir = cache_folder(cfg)
    reading = [keys.prompt, keys.response] if keys.prompt or keys.response else keys.text
    files = [part.as_file(cache_dir) for part in parts]
    file_ids = [part.file_id for part in parts]
    read = functools.partial(read_documents, keys=keys)
    texts = Texts(name, files, file_ids, read, reading, keys.dropping.names, is_strict)
    stream, record = cached_tokens(texts, tokenizer, cache_dir)
    return Dataset(stream, path, record, parts)


def _name_of(parts: list[FilePart]) -> str:
    name = f"{parts[0].path} from byte {parts[0].start:,}" if parts[0].start else str(parts[0].path)
    return f"{name} and {len(parts) - 1:,} more" if len(parts) > 1 else name


def _inspect(dataset: Dataset, budget: int) -> tuple[str, int, TokenizerRecord | None]:
    """Returns a dataset's content id, its highest token id and its tokenizer record. It scans up to `budget` tokens."""
    stream = dataset.stream
    record = dataset.record
    content_id = stream.content_id()
    if dataset.token_file and isinstance(stream, IndexedStream):
        record = TokenizerRecord.read(dataset.token_file.with_suffix(RECORD_SUFFIX))
        record = record if record and record.content_id == content_id else None
    return content_id, record.highest_id if record else stream.highest_id(min(budget, stream.scan_limit)), record


def _sizes(datasets: list[Dataset], paths: int) -> list[tuple[int, int]]:
    """Returns, for each path, its number of tokens and a hash of its shards' sizes."""
    sizes: list[list[int]] = [[] for _ in range(paths)]
    for dataset in datasets:
        sizes[dataset.path].append(dataset.stream.num_tokens)
    return [(sum(of_path), hash(tuple(of_path))) for of_path in sizes]


def _number_duplicates(datasets: list[Dataset], mesh: Mesh) -> None:
    """Appends "#2", "#3" and so on to the content ids of datasets that repeat another's content, and warns."""
    by_id: dict[str, list[Dataset]] = {}
    for dataset in datasets:
        by_id.setdefault(dataset.content_id, []).append(dataset)
    duplicates = [same for same in by_id.values() if len(same) > 1]
    for same in duplicates:
        for number, dataset in enumerate(same[1:], 2):
            dataset.content_id += f"#{number}"
    if duplicates and mesh.rank == 0:
        names = duplicates[0][0].stream.name, duplicates[0][1].stream.name
        logger.warning(
            "%s and %s have the same content, which is trained on twice as often (%s of the datasets repeat another)",
            *names,
            f"{sum(len(same) - 1 for same in duplicates):,}",
        )
