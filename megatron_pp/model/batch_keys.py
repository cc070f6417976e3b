"""Interprets the keys of a micro-batch: the boundaries of its packed documents, and the keys that must be refused.

Libraries describe sequence packing in different ways: `document_ids`, `seq_idx`, `cu_seqlens`, or `position_ids` that
restart. `read_documents` turns any of them into one document id for each token.

A key that changes the result in another library, such as `labels` or `loss_mask`, must not be silently ignored here, so
it is refused with advice. Any key that this file does not know is the caller's own, and is passed to the caller's loss.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_pp.errors import DataError
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.model.modules.pack import PADDING

_OFFSET_KEYS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_kv", "cu_seq_lens_q", "cu_seq_lens_k")
_DOCUMENT_KEYS = ("document_ids", "seq_idx", *_OFFSET_KEYS)
_OTHER_PACKING_KEY = re.compile(
    r"cu_(seq|doc).*|packed_seq_params|(seq|doc|document)_?(lens|lengths)|(segment|doc)_ids|(document|position)_id"
    r"|positions|cache_position"
)
_OTHER_INPUT_KEY = re.compile(
    r"inputs_embeds|past_key_values|pixel_values.*|input_features.*|block_sequence_ids|cu_seqlens.*_padded"
)
_LOSS_KEY = re.compile(r"(.*_)?masks?|.*_weights?|loss_.*|labels|target")
_LOSS_KEY_FOR_TOKENS = re.compile(r"weights?|label|(label|target)_ids|.*_labels")
"""These count only with a value for each token. With one for each sequence, they are more likely the caller's own."""
_NOT_LOSS_KEYS = ("attention_mask", "special_tokens_mask", "shift_labels")


def read_integers(batch: Mapping[str, Any], key: str, shape: torch.Size | None) -> Tensor:
    """Returns `batch[key]` as an int64 tensor of [batch, seq] on the host. Without a `shape`, any size is accepted."""
    wanted = f"{key} must be integers of shape {'[batch, seq]' if shape is None else list(shape)}"
    try:
        tensor = torch.as_tensor(batch[key])
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{wanted}: {error}") from error
    if key == "position_ids" and shape is not None and tensor.shape == (1, shape[1]):
        tensor = tensor.expand(shape)
    fits = (tensor.ndim == 2 and tensor.numel() > 0) if shape is None else (tensor.shape == shape)
    if not fits or (tensor.is_floating_point() and key != "attention_mask"):
        raise DataError(f"{wanted}, not {tensor.dtype} of {list(tensor.shape)}")
    if key == "attention_mask" and len(others := tensor[(tensor != 0) & (tensor != 1)]):
        raise DataError(
            f"attention_mask holds {others[0].item()}",
            advice="give 1 for a token and 0 for padding, and number packed sequences in document_ids",
        )
    return tensor.to("cpu", torch.int64)


def read_documents(batch: Mapping[str, Any], shape: torch.Size, positions: Tensor | None) -> Tensor:
    """Returns each token's document id, or PADDING. `positions` decide the boundaries only if no other key does."""
    stated = {key: _read_numbering(batch, key, shape) for key in _DOCUMENT_KEYS if key in batch}
    given = stated.get("document_ids")
    has_mask = "attention_mask" in batch
    if given is not None and len(stated) == 1 and not has_mask:
        return given
    is_padding = torch.zeros(shape, dtype=torch.bool, device="cpu") if given is None else given == PADDING
    is_real = ~is_padding
    if has_mask:
        is_real &= read_integers(batch, "attention_mask", shape) != 0

    # Each token is compared with the last real token before it, since padding may hold any value.
    columns = torch.arange(shape[1], device="cpu")
    previous = torch.nn.functional.pad(columns.where(is_real, -1).cummax(1).values, (1, -1), value=-1)
    has_previous = is_real & (previous >= 0)

    def change_since_previous(values: Tensor) -> Tensor:
        return values - values.gather(1, previous.clamp(min=0))

    starts_by_key = {key: has_previous & (change_since_previous(numbering) != 0) for key, numbering in stated.items()}
    if stated:
        first, starts = next(iter(starts_by_key.items()))
        if other := next((key for key, own in starts_by_key.items() if not torch.equal(own, starts)), None):
            raise DataError(
                f"{first} and {other} start documents at different tokens", advice="correct one, or leave it out"
            )
    elif positions is None:
        starts = torch.zeros_like(has_previous)
    else:  # as in transformers, positions may skip ahead within a document only beside an attention_mask
        starts = has_previous & (
            change_since_previous(positions) < 1 if has_mask else change_since_previous(positions) != 1
        )
    continues_after_a_gap = has_previous & ~starts & (previous != columns - 1)
    if (continues_after_a_gap & ~is_padding.roll(1, 1)).any():
        raise DataError(
            "attention_mask has a 0 between two tokens of one document, and attention cannot reach across padding",
            advice="move the padding to an end of the row, or give the two parts different document_ids",
        )
    return (starts.cumsum(1) if given is None else given).where(is_real, PADDING)


def _read_numbering(batch: Mapping[str, Any], key: str, shape: torch.Size) -> Tensor:
    """Returns [batch, seq] numbers that change where `key` starts a document."""
    if key not in _OFFSET_KEYS:
        return read_integers(batch, key, shape)
    offsets = _as_tensor_or_none(batch[key])
    rows, length = shape
    if offsets is not None and not offsets.is_floating_point() and offsets.squeeze().ndim == 1:
        offsets = offsets.flatten().long()
        row_starts = torch.arange(rows + 1, device="cpu") * length
        lengths = offsets.diff()
        if torch.isin(row_starts, offsets).all() and (lengths >= 0).all() and lengths.sum() == rows * length:
            return torch.repeat_interleave(lengths).view(shape)
    raise DataError(
        f"{key} must be one list of integers that rises from 0 to {rows * length}, the count of all tokens, and has "
        f"the start of every row of {length}",
        advice="correct it, or pass document_ids instead",
    )


def refuse_foreign_keys(batch: Mapping[str, Any], rows: int) -> None:
    """Raises DataError for a key that changes what other libraries' models compute, and that nothing here reads."""
    if "labels" in batch and "targets" not in batch and "shift_labels" not in batch:
        raise DataError(
            "a micro-batch has labels, which libraries shift differently",
            advice=f"pass targets instead, holding the token that each position should predict, or {NO_TARGET} for "
            "none. For the labels of transformers, that is torch.nn.functional.pad(labels[:, 1:], (0, 1), "
            f"value={NO_TARGET})",
        )
    if (is_causal := _as_tensor_or_none(batch.get("is_causal", True))) is None or not is_causal.all():
        raise DataError(
            "a micro-batch has is_causal set to false, and these models are always causal", advice="leave it out"
        )
    states_documents = any(key in batch for key in (*_DOCUMENT_KEYS, "position_ids"))
    for key, value in batch.items():
        if _OTHER_INPUT_KEY.fullmatch(str(key)):
            raise DataError(
                f"a micro-batch has {key}, which these models do not take",
                advice="leave it out, or rename it if it is only for your loss",
            )
        if not states_documents and _OTHER_PACKING_KEY.fullmatch(str(key)):
            numbers = _as_tensor_or_none(value)
            if numbers is None or numbers.numel() > rows:  # one number for each row packs nothing
                raise DataError(
                    f"a micro-batch has {key}, which is not read, so packed sequences would attend to each other",
                    advice="add document_ids, with the number of each token's sequence",
                )


def refuse_unread_loss_keys(batch: Mapping[str, Any], targets: Tensor) -> None:
    """Raises DataError for a mask or labels that cross-entropy would ignore, unless the targets already match them."""
    for key, value in batch.items():
        if value is None or key in _NOT_LOSS_KEYS or not _looks_like_a_loss_key(str(key), value, targets.shape):
            continue
        if not _is_applied(str(key), _as_tensor_or_none(value), targets):
            raise DataError(
                f"a micro-batch has {key}, which cross-entropy does not read, and which libraries shift differently",
                advice=f"put {NO_TARGET} in targets wherever a position should learn nothing, and leave {key} out. Or "
                "apply it in a loss of your own",
            )


def _looks_like_a_loss_key(key: str, value: Any, shape: torch.Size) -> bool:
    if _LOSS_KEY_FOR_TOKENS.fullmatch(key):
        return (numbers := _as_tensor_or_none(value)) is not None and numbers.shape == shape
    return _LOSS_KEY.fullmatch(key) is not None


def _is_applied(key: str, values: Tensor | None, targets: Tensor) -> bool:
    """Returns whether the targets already reflect a mask or labels.

    `values` may be aligned with the targets, as in Megatron-LM, or with the inputs, as in transformers.
    """
    if values is None or values.shape != targets.shape:
        return False
    has_target = targets != NO_TARGET
    holds_ids = re.search(r"(labels?|target|_ids)$", key)
    expected = targets if holds_ids else torch.ones_like(targets)
    lines_up_with_targets = (values == expected)[has_target].all()
    lines_up_with_inputs = (values[:, 1:] == expected[:, :-1])[has_target[:, :-1]].all()
    return bool(lines_up_with_targets or lines_up_with_inputs)


def _as_tensor_or_none(value: Any) -> Tensor | None:
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None
