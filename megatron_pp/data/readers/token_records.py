"""Reads pre-tokenized records, which hold token ids as the `datasets` library keeps them after tokenizing."""

import itertools
from typing import NamedTuple

import numpy as np

from megatron_pp.data.readers.fields import Fields
from megatron_pp.data.readers.json_records import parsed_if_json

IDS_KEY = "input_ids"
_MASK_KEYS = ("completion_mask", "assistant_masks", "loss_mask")
BESIDE_IDS_KEYS = ("labels", "attention_mask", "seq_lengths", *_MASK_KEYS)
_IGNORED_LABEL = -100
"""By the convention of transformers, this label marks a token that is not trained on."""


class Tokens(NamedTuple):
    """A document that needs no tokenizer."""

    ids: np.ndarray
    is_target: np.ndarray | None

    def size(self) -> int:
        return len(self.ids)


def token_documents(record: Fields, key: str) -> list[Tokens]:
    """Returns the documents in a record of token ids. The other fields mean what they do to transformers and TRL."""
    ids = _integers(record, key, None)
    is_real = np.ones(len(ids), dtype=bool)
    is_target = is_real.copy()
    if found := record.find("attention_mask"):
        is_real = _integers(record, found, len(ids)) != 0
    for found in filter(None, map(record.find, _MASK_KEYS)):
        is_target &= _integers(record, found, len(ids)) != 0
    if found := record.find("labels"):
        labels = _integers(record, found, len(ids))
        if ((labels != ids) & (labels != _IGNORED_LABEL) & is_real).any():
            raise record.error(f"{found!r} differs from {key!r} other than by {_IGNORED_LABEL}; give labels unshifted")
        is_target &= labels != _IGNORED_LABEL
    if len(outside := ids[is_real & ((ids < 0) | (ids >= 2**31))]):
        raise record.error(f"{key!r} holds {outside[0]}, which is no token id; fix or remove the record")
    lengths = _integers(record, found, None) if (found := record.find("seq_lengths")) else np.array([len(ids)])
    if lengths.sum() != len(ids) or (lengths < 0).any():
        raise record.error(f"'seq_lengths' does not add up to the {len(ids):,} ids; fix or remove the record")
    documents = []
    for start, stop in itertools.pairwise([0, *lengths.cumsum()]):
        kept = start + np.flatnonzero(is_real[start:stop])
        if len(kept):
            mask = None if is_target[kept[1:]].all() else is_target[kept]
            documents.append(Tokens(ids[kept].astype(np.int32), mask))
    return documents


def _integers(record: Fields, key: str, length: int | None) -> np.ndarray:
    """Returns a field as an array of integers, or raises DataError. It must have `length` items, if that is given."""
    values = parsed_if_json(record.values[key])
    if isinstance(values, list) and values and type(values[0]) is float:  # as pandas writes a padded column
        values = [int(value) if type(value) is float and value.is_integer() else value for value in values]
    is_flat = isinstance(values, list) and set(map(type, values)) <= {int, bool}
    if not is_flat or length not in (None, len(values)) or max(map(abs, values), default=0) >= 2**63:
        count = "" if length is None else f"{length:,} "
        raise record.error(f"{key!r} is not a list of {count}integers; fix or remove the record")
    return np.array(values, dtype=np.int64)
