"""Checkpoint averaging: writes the mean of several checkpoints' weights as a new checkpoint.

The mean is taken in fp32, one matrix at a time, so the model never has to fit in memory. LoRA adapters are merged
first. The average also records the data that the runs behind it have trained on, so that it is evaluated on their
held-out data and never on data that any of them has seen.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from megatron_pp.checkpoint.assets import Assets, saved_tokenizer
from megatron_pp.checkpoint.huggingface.exported_tensors import (
    adapter_pair_names,
    adapter_parts,
    merge_adapter,
    require_mergeable,
)
from megatron_pp.checkpoint.huggingface.tower_adapter import with_tower_merged
from megatron_pp.checkpoint.manifest import Manifest, architecture_differences
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.checkpoint.streamed_save import save_streamed
from megatron_pp.data.loader.loader_state import LoaderState, Place, Source, Split, content_of
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.errors import CheckpointError
from megatron_pp.model.shard import Stacked
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk, whole_chunk

logger = logging.getLogger(__name__)

_LATEST_TRAINING_STATE = "latest_position"
"""The key of an average's training state. It differs from the trainer's key, since no run may resume an average."""


def average(checkpoints: Sequence[Checkpoint], folder: Path) -> None:
    """Writes the mean of the checkpoints' weights to `folder`.

    Everything but the weights comes from the latest checkpoint: the one with most updates, and among equals the last.
    """
    checkpoints = sorted(checkpoints, key=lambda checkpoint: checkpoint.manifest.updates)
    latest = checkpoints[-1].manifest
    _require_one_architecture(checkpoints)
    assets = _common_assets(checkpoints)
    inputs = [_MergedWeights(checkpoint) for checkpoint in checkpoints]
    sources = [
        {"source": str(source.absolute()), "updates": manifest.updates, "seq_len": manifest.longest_seq_len()}
        for source, manifest in checkpoints
    ]
    records = [as_its_latest_input(checkpoint).manifest.extra for checkpoint in checkpoints]
    extra = {"averaged": sources, **record_of_runs(records)}
    model_cfg = asdict(replace(latest.saved_model_cfg(), lora=None))
    save_streamed(folder, _means(inputs), replace(latest, model_cfg=model_cfg, extra=extra, base=None), assets)


def record_of_runs(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns what an average records of its runs, given the manifest's `extra` of each input.

    That is the settings, step and data-loader state of the last input, whose held-out data is reduced by whatever the
    others have trained on.
    """
    *others, latest = records
    if "experiment" not in latest:
        return {}
    record: dict[str, Any] = {key: latest[key] for key in ("experiment", "identity") if key in latest}
    if "position" in latest:
        record[_LATEST_TRAINING_STATE] = latest["position"]
    if "data" in latest:
        loader_state = _loader_state_in(latest)
        for other in others:
            if "experiment" in other and "data" in other:
                _add_trained_data(loader_state, _loader_state_in(other))
        record["data"] = msgspec.to_builtins(loader_state)
    return record


def as_its_latest_input(checkpoint: Checkpoint) -> Checkpoint:
    """Returns an average with the training state of its latest input, and any other checkpoint as it is.

    An average that records no training state takes it, and the data-loader state, from that input if it still exists.
    """
    manifest, extra = checkpoint.manifest, checkpoint.manifest.extra
    if _LATEST_TRAINING_STATE in extra:
        extra = extra | {"position": extra[_LATEST_TRAINING_STATE]}
    elif "averaged" in extra:
        source = peek_checkpoint(Path(extra["averaged"][-1]["source"]))
        if source and _are_of_the_same_step(source.manifest, manifest):
            extra = source.manifest.extra | extra
    return checkpoint._replace(manifest=replace(manifest, extra=extra))


def _are_of_the_same_step(one: Manifest, other: Manifest) -> bool:
    """Returns whether two manifests have the same number of optimizer updates and the same experiment."""
    return (one.updates, one.extra.get("experiment")) == (other.updates, other.extra.get("experiment"))


def _loader_state_in(extra: dict[str, Any]) -> LoaderState:
    loader_state = msgspec.convert(extra["data"], LoaderState)
    loader_state.fill_in_splits()
    return loader_state


def _add_trained_data(loader_state: LoaderState, other: LoaderState) -> None:
    """Removes whatever the `other` run has trained on from the data that `loader_state` holds out for evaluation."""
    lineage = loader_state.lineage()
    by_content: dict[str, list[Source]] = {}
    for key, source in lineage:
        by_content.setdefault(content_of(key), []).append(source)
    foreign_files: set[str] = set()
    for key, theirs in other.lineage():
        assert theirs.split is not None
        for ours in by_content.get(content_of(key), ()):
            place = theirs.places[1] if theirs.places and theirs.files == ours.files else None
            _score_only_from(ours, theirs.split.scored_from, place)
        if content_of(key) not in by_content:
            loader_state.inherited[key] = theirs
            foreign_files.update(theirs.files)
    for _, ours in lineage:
        if not foreign_files.isdisjoint(ours.files):  # the other run tokenized the same files differently
            _score_only_from(ours, sys.maxsize, None)


def _score_only_from(source: Source, token: int, place: Place | None) -> None:
    """Moves the start of the held-out data up to `token`, which is at `place` in the text files, or at their end."""
    assert source.split is not None
    if token > source.split.scored_from:
        source.split = Split(source.split.stop, token)
        source.places = source.places and (source.places[0], place or Place(len(source.files)))


class _MergedWeights:
    """One checkpoint's weights in fp32, with any LoRA adapter merged in.

    Adapters cannot be averaged apart, since the mean of B times the mean of A is not the mean of B @ A.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._reader = CheckpointReader(checkpoint)
        self.outline = self._reader.outline
        require_mergeable(self.outline, f"leave {checkpoint.folder} out of the average")
        self._adapters = adapter_parts(self.outline)

    def matrix(self, name: str, part: Stacked) -> Tensor:
        """Returns one of the matrices that the parameter `name` fuses or stacks."""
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
    """Yields the mean of each matrix, and then of each buffer."""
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
    """Returns the running mean, which keeps a weight that is equal in all inputs, such as a frozen one, exact."""
    mean = next(tensors)
    for count, tensor in enumerate(tensors, start=2):
        mean.lerp_(tensor, 1 / count)
    return mean


def _require_one_architecture(checkpoints: Sequence[Checkpoint]) -> None:
    *others, latest = checkpoints
    for other in others:
        pair = other.manifest.saved_model_cfg(), latest.manifest.saved_model_cfg()
        if differences := architecture_differences(*pair, may_differ=["lora"], name_of_here=f"in {latest.folder}"):
            more = f", and {len(differences) - 1} more keys differ" if len(differences) > 1 else ""
            raise CheckpointError(
                f"{other.folder} holds another architecture: {differences[0]}{more}",
                advice="average checkpoints of one model",
            )


def _common_assets(checkpoints: Sequence[Checkpoint]) -> Assets:
    """Returns the assets of the latest checkpoint that has a tokenizer, with the stop tokens of all."""
    with_tokenizer = [(each, name) for each in checkpoints if (name := saved_tokenizer(each))]
    chosen = with_tokenizer[-1][0] if with_tokenizer else checkpoints[-1]
    assets = Assets.of_checkpoint(chosen)
    if with_tokenizer:
        tokenizer = load_tokenizer(with_tokenizer[-1][1])
        for other, name in with_tokenizer[:-1]:
            theirs = load_tokenizer(name)
            if (theirs.base_vocab, theirs.added_tokens) != (tokenizer.base_vocab, tokenizer.added_tokens):
                raise CheckpointError(
                    f"{other.folder} and {chosen.folder} have tokenizers with other tokens, so the rows of their "
                    "embeddings do not mean the same",
                    advice="average checkpoints of one tokenizer",
                )
        if without_tokenizer := [each.folder for each in checkpoints if not saved_tokenizer(each)]:
            logger.warning("%s records no tokenizer; the average gets that of %s", without_tokenizer[0], chosen.folder)
        if assets.tokenizer is None:  # format version 1 may name a tokenizer without holding its files
            assets = assets.trained_with(tokenizer, set())
    stop_ids = (number for each in reversed(checkpoints) for number in each.manifest.stop_ids or ())
    return replace(with_tower_merged(assets), stop_ids=list(dict.fromkeys(stop_ids)))
