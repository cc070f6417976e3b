"""Takes over an entry of the token cache's version 1, where that has the tokens that would be made now.

Version 1 kept no notes, lost tool calls and system prompts, and doubled start and end tokens. So chats, and texts with
such a pair, are tokenized again.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from megatron_pp.data.cache_access import restrict_to_readers_of
from megatron_pp.data.dataset_writer import Written
from megatron_pp.data.documents import Document
from megatron_pp.data.encoding import encode
from megatron_pp.data.indexed import IndexedStream
from megatron_pp.data.notes import Notes
from megatron_pp.data.text_file import Advance
from megatron_pp.data.tokenizer import KEY, Tokenizer
from megatron_pp.errors import DataError
from megatron_pp.hub import find_file

_DOCUMENTS_COMPARED = 16
_BLOCK = 1 << 22


def adopt_version_1(
    draft: Path,
    stamps: list[tuple[str, int, int]],
    reading: object,
    tokenizer: Tokenizer,
    read_first_file: Callable[[Advance, Notes], Iterable[Document]],
) -> Written | None:
    """Links the old entry's files into `draft`. None if there is no entry that will do."""
    key = json.dumps([1, stamps, reading, _old_fingerprint(tokenizer)])
    old = draft.with_name(hashlib.sha256(key.encode()).hexdigest()[:32])
    try:
        stream = IndexedStream(old / "tokens", str(old))
    except DataError:
        return None
    restrict_to_readers_of((Path(name) for name, *_ in stamps), old)
    written = Written(stop_ids={tokenizer.end_id}, is_used=np.zeros(tokenizer.vocab_size, dtype=bool))
    first = list(itertools.islice(read_first_file(lambda _: None, written.notes), _DOCUMENTS_COMPARED))
    if not first or written.notes:
        return None
    if not np.array_equal(head := encode(tokenizer, first).tokens, stream.read(0, len(head))):
        return None
    marks = {tokenizer.end_id, *tokenizer.start_ids[:1]}
    shares_mark = tokenizer.start_ids[:1] == [tokenizer.end_id]  # then two in a row stand between any two documents
    for start in range(0, stream.num_tokens, _BLOCK):
        tokens = stream.read(start, start + _BLOCK + 2)
        repeats = (tokens[1:] == tokens[:-1]) & np.isin(tokens[1:], list(marks))
        if (repeats[1:] & repeats[:-1] if shares_mark else repeats).any() or tokens.max() >= tokenizer.vocab_size:
            return None
        written.is_used[tokens] = True
    written.highest_id = int(np.flatnonzero(written.is_used)[-1])
    for name in ("tokens.bin", "tokens.idx"):
        try:
            os.link(old / name, draft / name)
        except OSError:  # not every file system has hard links
            (draft / name).symlink_to(Path("..", old.name, name))
    return written


def _old_fingerprint(tokenizer: Tokenizer) -> str | None:
    if tokenizer.source == "bytes":
        return "bytes"
    named = Path(tokenizer.source).expanduser()
    path = named if named.is_file() else find_file(tokenizer.source, "tokenizer.json", KEY, required=False)
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}:{tokenizer.end_id}" if path else None
