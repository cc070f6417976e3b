"""Opens the paths of a run, and learns what each dataset in them is."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megatron_pp.config.data import BUILTIN_CORPUS, DataConfig
from megatron_pp.data.background import concurrently, one_by_one
from megatron_pp.data.documents import read_documents, read_source_code, standard_library_files
from megatron_pp.data.file_ids import sampled_file_id
from megatron_pp.data.indexed import IndexedStream
from megatron_pp.data.sources import Source, find_in_store, find_source
from megatron_pp.data.token_cache import Texts, cached_tokens
from megatron_pp.data.token_files import open_token_file
from megatron_pp.data.token_stream import BUDGET_OF_AN_ID, FULL_SCAN_TOKENS, TokenStream
from megatron_pp.data.tokenizer import ByteTokenizer, Tokenizer
from megatron_pp.data.tokenizer_record import RECORD_SUFFIX, TokenizerRecord, require_one_tokenizer
from megatron_pp.data.url_path import DataPath, UrlPath
from megatron_pp.data.url_store import Stores, cache_folder
from megatron_pp.data.windows import validation_start
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError, StoreDownError
from megatron_pp.urls import is_url, without_credentials

logger = logging.getLogger(__name__)

_URL_SCAN_TOKENS = 1 << 24
"""The most that is fetched, of all of a list's URLs together, only to learn the size of the vocabulary."""


@dataclass
class Dataset:
    """A shard of tokens, or text files that are tokenized together."""

    stream: TokenStream
    path: int
    """Which of `data_cfg.paths` it is in."""
    record: TokenizerRecord | None = None
    file_ids: list[str] = field(default_factory=list)
    token_file: DataPath | None = None
    content_id: str = ""
    highest_id: int = 0

    @property
    def was_text(self) -> bool:
        return self.token_file is None and self.record is not None and self.record.tokenizer is not None


def open_datasets(
    cfg: DataConfig,
    key: str,
    tokenizer: Tokenizer | None,
    known_texts: list[list[str]],
    knows_vocabulary: bool,
    mesh: Mesh,
) -> list[Dataset]:
    """Text is read as bytes if there is no tokenizer. Files that were one of `known_texts` stay together.

    `key` is what messages call `cfg.paths`.
    """
    with mesh.failing_together():
        each = concurrently if any(map(is_url, cfg.paths)) else one_by_one
        sources = each(functools.partial(_find_path, stores=Stores(cfg, key)), cfg.paths)
        datasets = each(lambda shard: _open_shard(*shard, cfg), list(_shards(sources)))
        for number, (path, source) in enumerate(zip(cfg.paths, sources, strict=True)):
            if source.passed_over and mesh.rank == 0:
                logger.warning("%s: %s", without_credentials(path), source.passed_over_warning())
            datasets += _text_files(source.files, number, cfg, tokenizer or ByteTokenizer(), known_texts)
        datasets.sort(key=lambda dataset: dataset.path)
        _limit_scans_of_urls([it.stream for it in datasets if it.stream.is_remote], knows_vocabulary)
        # With a known vocabulary the scan is only an early warning, so a rank's shards share one budget.
        own = range(mesh.rank, len(datasets), mesh.world_size)
        budget = FULL_SCAN_TOKENS // max(1, len(own) if knows_vocabulary else 1)
        facts = dict(zip(own, each(lambda index: _inspect(datasets[index], budget), own), strict=True))
        sizes = _sizes(datasets, len(cfg.paths))
    first_sizes = mesh.from_first(sizes)
    with mesh.failing_together():
        for path, first, ours in zip(without_credentials(cfg.paths), first_sizes, sizes, strict=True):
            if first != ours:
                raise DataError(
                    f"{key}: {path} has {first[0]:,} tokens on rank 0 and {ours[0]:,} on rank {mesh.rank}, "
                    "or other shards; give every node the same files"
                )
    for found in mesh.gather(facts):
        for index, (content_id, highest_id, record) in found.items():
            dataset = datasets[index]
            dataset.content_id, dataset.highest_id, dataset.record = content_id, highest_id, record
    _tell_twins_apart(datasets, mesh)
    split_at_end_tokens(datasets, tokenizer)
    return datasets


def split_at_end_tokens(datasets: Iterable[Dataset], tokenizer: Tokenizer | None) -> None:
    """Gives documents to the files that have no index."""
    for dataset in datasets:
        if type(dataset.stream) is TokenStream and tokenizer is not None:
            dataset.stream.split_at = tokenizer.end_id


def require_one_vocabulary(datasets: Iterable[Dataset], tokenizer: Tokenizer | None) -> None:
    require_one_tokenizer({it.stream.name: it.record for it in datasets if it.token_file and it.record}, tokenizer)


def find_path(name: str, key: str) -> Source:
    """A quick check, which opens no data and does not wait for a store to come back. It raises DataError."""
    try:
        return _find_path(name, Stores(DataConfig(), key, retries=False))
    except StoreDownError as error:
        raise DataError(str(error)) from error


def _find_path(name: str, stores: Stores) -> Source:
    if name == BUILTIN_CORPUS:
        return Source([], standard_library_files(), [])
    try:
        return find_in_store(name, stores) if is_url(name) else find_source(name)
    except DataError as error:
        if str(error).startswith(f"{stores.key}="):
            raise
        raise DataError(f"{stores.key}: {error}") from error.__cause__


def _shards(sources: list[Source]) -> Iterator[tuple[DataPath, int, bool]]:
    """Each token file, the number of its path, and whether that path has Megatron pairs."""
    for path, source in enumerate(sources):
        has_pairs = any(file.suffix == ".bin" and file.with_suffix(".idx").exists() for file in source.token_files)
        yield from ((file, path, has_pairs) for file in source.token_files)


def _open_shard(file: DataPath, path: int, is_beside_pairs: bool, cfg: DataConfig) -> Dataset:
    stream = open_token_file(file, cfg.token_dtype, is_beside_pairs)
    if isinstance(file, UrlPath):  # the corpus will ask this of one shard after another, and find it in the cache
        validation_start(stream, cfg.val_fraction)
    return Dataset(stream, path, token_file=file)


def _limit_scans_of_urls(streams: list[TokenStream], knows_vocabulary: bool) -> None:
    """A scan is a download, so only little data gets one, and only if nothing else tells the vocabulary."""
    if knows_vocabulary or sum(stream.num_tokens for stream in streams) > _URL_SCAN_TOKENS:
        for stream in streams:
            stream.scan_limit = BUDGET_OF_AN_ID


def _text_files(
    files: list[Path], path: int, cfg: DataConfig, tokenizer: Tokenizer, known_texts: list[list[str]]
) -> Iterator[Dataset]:
    name, keys = cfg.paths[path], cfg.record_keys()
    if not files:
        return
    if name == BUILTIN_CORPUS:
        all_texts = [Texts(name, files, [], read_source_code, "")]
    else:
        reading = [keys.prompt, keys.response] if keys.prompt or keys.response else keys.text
        read = functools.partial(read_documents, keys=keys)
        groups = _regrouped({file: sampled_file_id(file) for file in files}, known_texts)
        all_texts = [
            Texts(name if len(groups) == 1 else _name_of(group), list(group), list(group.values()), read, reading)
            for group in groups
        ]
    for texts in all_texts:
        stream, record = cached_tokens(texts, tokenizer, cache_folder(cfg))
        yield Dataset(stream, path, record, texts.file_ids)


def _regrouped(ids: dict[Path, str], known_texts: Iterable[list[str]]) -> list[dict[Path, str]]:
    """Each known dataset whose files are all here, in their old order, and then the other files as one."""
    files_by_id: dict[str, list[Path]] = {}
    for file, file_id in ids.items():
        files_by_id.setdefault(file_id, []).append(file)
    groups = []
    for known in known_texts if ids else ():
        if all(len(files_by_id.get(file_id, ())) >= count for file_id, count in Counter(known).items()):
            groups.append({files_by_id[file_id].pop(0): file_id for file_id in known})
    rest = {file: file_id for file, file_id in ids.items() if file in files_by_id[file_id]}
    # Empty files cannot be a dataset by themselves.
    return [*groups, rest] if rest and (not groups or any(file.stat().st_size for file in rest)) else groups


def _name_of(files: dict[Path, str]) -> str:
    return f"{next(iter(files))}{f' and {len(files) - 1:,} more' * (len(files) > 1)}"


def _inspect(dataset: Dataset, budget: int) -> tuple[str, int, TokenizerRecord | None]:
    stream, record = dataset.stream, dataset.record
    content_id = stream.content_id()
    if dataset.token_file and isinstance(stream, IndexedStream):
        record = TokenizerRecord.read(dataset.token_file.with_suffix(RECORD_SUFFIX))
        record = record if record and record.content_id == content_id else None
    return content_id, record.highest_id if record else stream.highest_id(min(budget, stream.scan_limit)), record


def _sizes(datasets: list[Dataset], paths: int) -> list[tuple[int, int]]:
    """For each path, its tokens and a hash of its shards' sizes."""
    sizes: list[list[int]] = [[] for _ in range(paths)]
    for dataset in datasets:
        sizes[dataset.path].append(dataset.stream.num_tokens)
    return [(sum(of_path), hash(tuple(of_path))) for of_path in sizes]


def _tell_twins_apart(datasets: list[Dataset], mesh: Mesh) -> None:
    by_id: dict[str, list[Dataset]] = {}
    for dataset in datasets:
        by_id.setdefault(dataset.content_id, []).append(dataset)
    twins = [same for same in by_id.values() if len(same) > 1]
    for same in twins:
        for number, dataset in enumerate(same[1:], 2):
            dataset.content_id += f"#{number}"
    if twins and mesh.rank == 0:
        names = twins[0][0].stream.name, twins[0][1].stream.name
        logger.warning(
            "%s and %s have the same content, which is trained on twice as often (%s of the datasets repeat another)",
            *names,
            f"{sum(len(same) - 1 for same in twins):,}",
        )
