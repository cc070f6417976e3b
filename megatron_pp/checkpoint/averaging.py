"""The mean of several checkpoints' weights, as a checkpoint. One matrix is summed at a time, in fp32."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_pp.checkpoint.assets import Assets, saved_tokenizer
from megatron_pp.checkpoint.averaged_run import as_its_latest_input, record_of_runs
from megatron_pp.checkpoint.huggingface.exported_tensors import (
    adapter_pair_names,
    adapter_parts,
    merge_adapter,
    require_mergeable,
)
from megatron_pp.checkpoint.huggingface.tower_adapter import with_tower_merged
from megatron_pp.checkpoint.manifest import architecture_differences
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.checkpoint.streamed_save import save_streamed
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.errors import CheckpointError
from megatron_pp.model.stacked import Stacked
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk, whole_chunk

logger = logging.getLogger(__name__)


def average(checkpoints: Sequence[Checkpoint], folder: Path) -> None:
    """What is not a weight comes from the latest: the one with most updates, and among equals the last."""
    checkpoints = sorted(checkpoints, key=lambda checkpoint: checkpoint.manifest.updates)
    latest = checkpoints[-1].manifest
    _require_one_architecture(checkpoints)
    assets, inputs = _common_assets(checkpoints), [_MergedWeights(checkpoint) for checkpoint in checkpoints]
    sources = [
        {"source": str(source.absolute()), "updates": manifest.updates, "seq_len": manifest.longest_seq_len()}
        for source, manifest in checkpoints
    ]
    records = [as_its_latest_input(checkpoint).manifest.extra for checkpoint in checkpoints]
    extra = {"averaged": sources, **record_of_runs(records)}
    model_cfg = asdict(replace(latest.saved_model_cfg(), lora=None))
    save_streamed(folder, _means(inputs), replace(latest, model_cfg=model_cfg, extra=extra, base=None), assets)


class _MergedWeights:
    """One checkpoint's weights in fp32, with any adapter added in: the mean of A and of B is not that of B @ A."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._reader = CheckpointReader(checkpoint)
        self.outline = self._reader.outline
        require_mergeable(self.outline, f"leave {checkpoint.folder} out of the average")
        self._adapters = adapter_parts(self.outline)

    def matrix(self, name: str, part: Stacked) -> Tensor:
        """One of those that a parameter stacks."""
        weight = self._read(name, part)
        sides = self._adapters.keys() & adapter_pair_names(part.name)
        merge_adapter(part.name, weight, {side: self._read(*self._adapters[side]) for side in sides}, self.outline)
        return weight

    def _read(self, name: str, part: Stacked) -> Tensor:
        values = torch.empty(part.box, dtype=torch.float32)
        self._reader.read_into([Chunk(WEIGHTS, name, self.outline.shapes[name], part.offsets, values)])
        return values.view(part.shape)

    def buffer(self, name: str, like: Tensor) -> Tensor:
        values = torch.empty(like.shape, dtype=torch.float32 if like.is_floating_point() else like.dtype)
        self._reader.read_into([whole_chunk(name, values)])
        return values


def _means(inputs: Sequence[_MergedWeights]) -> Iterator[Chunk]:
    outline = inputs[-1].outline
    for name, shape in outline.base_shapes.items():
        # Two families may hold one architecture, so each input has its own names for the parts.
        for parts in zip(*(each.outline.stored_tensors(name) for each in inputs), strict=True):
            mean = _mean(each.matrix(name, part) for each, part in zip(inputs, parts, strict=True))
            yield Chunk(WEIGHTS, name, shape, parts[0].offsets, mean.view(parts[0].box))
    for name, like in outline.decoder.named_buffers():
        if like.is_floating_point():
            yield whole_chunk(name, _mean(each.buffer(name, like) for each in inputs))
        else:
            logger.info("the buffer %s is %s and has no mean, so it is the latest checkpoint's", name, like.dtype)
            yield whole_chunk(name, inputs[-1].buffer(name, like))


def _mean(tensors: Iterator[Tensor]) -> Tensor:
    """A running mean, which leaves a weight that is the same in all, such as a frozen one, exactly as it is."""
    mean = next(tensors)
    for count, tensor in enumerate(tensors, start=2):
        mean.lerp_(tensor, 1 / count)
    return mean


def _require_one_architecture(checkpoints: Sequence[Checkpoint]) -> None:
    *others, latest = checkpoints
    for other in others:
        pair = other.manifest.saved_model_cfg(), latest.manifest.saved_model_cfg()
        if differences := architecture_differences(*pair, may_differ=["lora"], name_of_here=f"in {latest.folder}"):
            more = f", and {len(differences) - 1} more keys differ" * (len(differences) > 1)
            raise CheckpointError(
                f"{other.folder} holds another architecture: {differences[0]}{more}",
                advice="average checkpoints of one model",
            )


def _common_assets(checkpoints: Sequence[Checkpoint]) -> Assets:
    """Those of the latest that has a tokenizer, with the stop tokens of all."""
    named = [(each, name) for each in checkpoints if (name := saved_tokenizer(each))]
    chosen = named[-1][0] if named else checkpoints[-1]
    assets = Assets.of_checkpoint(chosen)
    if named:
        tokenizer = load_tokenizer(named[-1][1])
        for other, name in named[:-1]:
            theirs = load_tokenizer(name)
            if (theirs.base_vocab, theirs.added_tokens) != (tokenizer.base_vocab, tokenizer.added_tokens):
                raise CheckpointError(
                    f"{other.folder} and {chosen.folder} have tokenizers with other tokens, so the rows of their "
                    "embeddings do not mean the same",
                    advice="average checkpoints of one tokenizer",
                )
        if unnamed := [each.folder for each in checkpoints if not saved_tokenizer(each)]:
            logger.warning("%s records no tokenizer; the average gets that of %s", unnamed[0], chosen.folder)
        if assets.tokenizer is None:  # format version 1 may only name it
            assets = assets.trained_with(tokenizer, set())
    stop_ids = (number for each in reversed(checkpoints) for number in each.manifest.stop_ids or ())
    return replace(with_tower_merged(assets), stop_ids=list(dict.fromkeys(stop_ids)))
