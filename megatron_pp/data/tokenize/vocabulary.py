"""Tells whether the ids that weights have learnt still mean the same tokens under another tokenizer."""

import re
from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.data.tokenize.tokenizer import Tokenizer

_RESERVED_TOKEN = re.compile(r"reserved|unused|place.?holder|dummy|(special|control|extra)_(id_)?\d", re.IGNORECASE)


def changed_meaning(before: Tokenizer, now: Tokenizer) -> str | None:
    """Describes the first id whose meaning has changed, or returns None.

    `now` may have more tokens, lack added ones, spell its end token otherwise, and give names to reserved ids.
    """
    old_tokens, new_tokens = _tokens_by_id(before), _tokens_by_id(now)
    new_ids = {token: number for number, token in new_tokens.items()}
    for number in sorted(number for number, token in old_tokens.items() if new_tokens.get(number) != token):
        old, new = old_tokens[number], new_tokens.get(number)
        if old in new_ids:
            return f"{old!r} was id {number} and would be id {new_ids[old]}"
        is_free = new is None or number == before.end_id == now.end_id or _RESERVED_TOKEN.search(old)
        if not (number in before.added_tokens and is_free):
            return f"id {number} was {old!r} and would be {'unused' if new is None else repr(new)}"
    return None


def _tokens_by_id(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token for token, number in tokenizer.base_vocab.items()} | tokenizer.added_tokens


class _Model(msgspec.Struct):
    vocab: Any


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken]


def list_the_same_tokens(first: str, second: str) -> bool:
    """Returns whether two folders' tokenizer.json list the same tokens, or False if it cannot tell.

    That is far quicker than loading the tokenizers.
    """
    if "bytes" in (first, second):  # that name never means a folder
        return False
    try:
        files = [Path(folder, "tokenizer.json").expanduser().read_bytes() for folder in (first, second)]
        decode = msgspec.json.Decoder(_TokenizerFile).decode
        return files[0] == files[1] or decode(files[0]) == decode(files[1])
    except (OSError, ValueError):
        return False
