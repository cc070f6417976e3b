"""The mean of several checkpoints' weights, as a checkpoint. One matrix is summed at a time, in fp32."""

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

# What an average records of the runs behind it, so that it is scored on the right data, and on none it has seen.

_LATEST_POSITION = "latest_position"
"""An average keeps its position under this name and not the trainer's, since no run may go on from it."""


def record_of_runs(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the settings, step and data-loader state of the last input, from the `extra` of each."""
    *others, latest = records
    if "experiment" not in latest:
        return {}
    record: dict[str, Any] = {key: latest[key] for key in ("experiment", "identity") if key in latest}
    if "position" in latest:
        record[_LATEST_POSITION] = latest["position"]
    if "data" in latest:
        history = _history_in(latest)
        for other in others:
            if "experiment" in other and "data" in other:
                _add_trained_data(history, _history_in(other))
        record["data"] = msgspec.to_builtins(history)
    return record


def as_its_latest_input(checkpoint: Checkpoint) -> Checkpoint:
    """Returns an average with the position of its latest input, and any other checkpoint as it is.

    An average that records no position gets it, and the data-loader state, from that input if it is still there.
    """
    manifest, extra = checkpoint.manifest, checkpoint.manifest.extra
    if _LATEST_POSITION in extra:
        extra = extra | {"position": extra[_LATEST_POSITION]}
    elif "averaged" in extra:
        source = peek_checkpoint(Path(extra["averaged"][-1]["source"]))
        if source and _are_of_one_update(source.manifest, manifest):
            extra = source.manifest.extra | extra
    return checkpoint._replace(manifest=replace(manifest, extra=extra))


def _are_of_one_update(one: Manifest, other: Manifest) -> bool:
    return (one.updates, one.extra.get("experiment")) == (other.updates, other.extra.get("experiment"))


def _history_in(extra: dict[str, Any]) -> LoaderState:
    history = msgspec.convert(extra["data"], LoaderState)
    history.fill_in_splits()
    return history


def _add_trained_data(history: LoaderState, other: LoaderState) -> None:
    """Takes whatever the `other` run has trained on out of the data that `history` scores."""
    lineage = history.lineage()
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
            history.inherited[key] = theirs
            foreign_files.update(theirs.files)
    for _, ours in lineage:
        if not foreign_files.isdisjoint(ours.files):  # it read the same files into other tokens
            _score_only_from(ours, sys.maxsize, None)


def _score_only_from(source: Source, token: int, place: Place | None) -> None:
    """Moves the start of the scored data up to `token`. It lies at `place` in the text files, or else at their end."""
    assert source.split is not None
    if token > source.split.scored_from:
        source.split = Split(source.split.stop, token)
        source.places = source.places and (source.places[0], place or Place(len(source.files)))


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
