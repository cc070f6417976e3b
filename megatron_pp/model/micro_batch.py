"""Validates the micro-batches that `PackedModel` is given, fills in their targets, and pads them to one shape."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.device.accelerator import to_device
from megatron_pp.errors import DataError
from megatron_pp.kernels.attention.packed_attention import attended_pairs, is_document_start
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.model.batch_keys import read_documents, read_integers, refuse_foreign_keys
from megatron_pp.model.modules.pack import PADDING, Pack

_TARGET_KEYS = ("targets", "shift_labels")


def next_token_targets(input_ids: Tensor, document_ids: Tensor) -> Tensor:
    """Returns each position's next token, or NO_TARGET at the end of a document and in padding."""
    return _next_in_document(input_ids, document_ids, NO_TARGET)


def _next_in_document(values: Tensor, document_ids: Tensor, at_the_end: int) -> Tensor:
    """Shifts `values` left by one position within each document, and fills the last position with `at_the_end`."""
    continues = (document_ids[:, 1:] == document_ids[:, :-1]) & (document_ids[:, 1:] != PADDING)
    shifted = torch.full_like(values, at_the_end)
    shifted[:, :-1] = values[:, 1:].where(continues, at_the_end)
    return shifted


class DeviceBatch(NamedTuple):
    """A micro-batch that has been padded and moved to the device."""

    input_ids: Tensor
    targets: Tensor
    pack: Pack


class MicroBatch(NamedTuple):
    """A validated micro-batch. Its tensors are int64, of [batch, seq], and on the host."""

    input_ids: Tensor
    targets: Tensor
    document_ids: Tensor
    position_ids: Tensor | None
    given: Mapping[str, Any]
    """The batch as the caller passed it, with any keys of the caller's own."""

    @staticmethod
    def check(batch: Any, vocab_size: int) -> "MicroBatch":
        """Builds one from a dict or a tensor of ids. Raises DataError if the batch is not valid."""
        if isinstance(batch, Tensor):
            batch = {"input_ids": batch}
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise DataError(
                "a micro-batch must be a dict with input_ids", advice="pass data_proc_fn to make one from your data"
            )
        ids = read_integers(batch, "input_ids", None)
        keys = {key: value for key, value in batch.items() if value is not None}
        refuse_foreign_keys(keys, len(ids))
        positions = read_integers(keys, "position_ids", ids.shape) if "position_ids" in keys else None
        documents = read_documents(keys, ids.shape, positions)
        is_real = documents != PADDING
        ids = ids.where(is_real, 0)
        stated = [read_integers(keys, key, ids.shape).where(is_real, NO_TARGET) for key in _TARGET_KEYS if key in keys]
        if len(stated) == 2 and not torch.equal(*stated):
            raise DataError("targets and shift_labels differ, and both say what to predict", advice="leave one out")
        targets = stated[0] if stated else next_token_targets(ids, documents)
        for key, tokens in (("input_ids", ids), ("targets", targets[targets != NO_TARGET])):
            if len(outside := tokens[(tokens < 0) | (tokens >= vocab_size)]):
                raise DataError(
                    f"{key} holds token id {int(outside[0])}, outside model_cfg.vocab_size={vocab_size}",
                    advice="raise vocab_size or check the tokenizer",
                )
        return MicroBatch(ids, targets, documents, positions, batch)

    @staticmethod
    def empty() -> "MicroBatch":
        nothing = torch.empty(0, 0, dtype=torch.int64)
        return MicroBatch(nothing, nothing, nothing, None, {})

    def ahead(self, depth: int) -> list["MicroBatch"]:
        """Returns a batch for each multi-token prediction layer, each shifted one more token within its documents."""
        batches = [self]
        for _ in range(depth):
            ids = _next_in_document(batches[-1].input_ids, self.document_ids, 0)
            targets = _next_in_document(batches[-1].targets, self.document_ids, NO_TARGET)
            batches.append(self._replace(input_ids=ids, targets=targets))
        return batches[1:]

    def counts(self, window: int | None, depth: int = 0) -> Tensor:
        """Returns the counts that normalise the losses and give the FLOPs.

        In order, they are: the targets, the real tokens, the query-key pairs within `window`, those pairs without a
        window, and the targets of each batch in `ahead(depth)`.
        """
        is_real = self.document_ids != PADDING
        lengths = torch.bincount(is_document_start(self.document_ids).flatten().cumsum(0)[is_real.flatten()])
        targets = (self.targets != NO_TARGET).sum()
        mtp_targets = [(batch.targets != NO_TARGET).sum() for batch in self.ahead(depth)]
        pairs = [attended_pairs(lengths, limit).sum() for limit in (window, None)]
        return torch.stack([targets, is_real.sum(), *pairs, *mtp_targets])

    def padded(self, shape: tuple[int, int], device: torch.device) -> DeviceBatch:
        positions = None if self.position_ids is None else _pad(self.position_ids, shape, 0)
        ids, targets = (to_device(tensor, device) for tensor in self.padded_tokens(shape))
        return DeviceBatch(ids, targets, Pack.of(_pad(self.document_ids, shape, PADDING), device, positions))

    def padded_tokens(self, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Returns the input ids and the targets, padded to `shape`."""
        return _pad(self.input_ids, shape, 0), _pad(self.targets, shape, NO_TARGET)

    def for_callback(self, device: torch.device) -> dict[str, Any]:
        """Returns the caller's own batch on the device, with its targets and document ids filled in."""
        batch = {**self.given, "targets": self.targets, "document_ids": self.document_ids}
        return {key: to_device(value, device) if isinstance(value, Tensor) else value for key, value in batch.items()}


def _pad(tensor: Tensor, shape: tuple[int, int], value: int) -> Tensor:
    padded = tensor.new_full(shape, value)
    padded[: tensor.shape[0], : tensor.shape[1]] = tensor
    return padded
