"""A rank's sharded weights and optimizer state, as the chunks that a checkpoint saves and loads.

A chunk is a rectangular slice of a full tensor, so it means the same under every parallelism. This module also checks
that a checkpoint fits the model and the optimizer before anything is loaded from it.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.model import WEIGHTLESS_KEYS
from megatron_pp.config.optim import OptimConfig
from megatron_pp.config.schema.origins import is_set
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError
from megatron_pp.model.decoder import VALUE_WEIGHT
from megatron_pp.optim.distributed_optimizer import MASTER, MUON_MOMENTUM, DistributedOptimizer
from megatron_pp.outline import layer_of
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.zero.buckets import Bucket, finish_gathers, gather_weights
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk, shard_chunks, whole_chunk

logger = logging.getLogger(__name__)

_PLUG_IN_GROUP_PREFIX = "optimizer_plug_in."

ReadInto = Callable[[Iterator[Chunk]], None]
"""A function that fills the `values` of each chunk that it is given."""


class ModelState:
    """One rank's shards of the weights and optimizer state. Over all ranks, the chunks cover every element once."""

    def __init__(self, model: RankModel, optimizer: DistributedOptimizer | None, mesh: Mesh) -> None:
        self._model, self._optimizer, self._mesh = model, optimizer, mesh
        self._outline, self._cfg = model.outline, model.outline.cfg

    def _state_of(self, bucket: Bucket) -> dict[str, Tensor]:
        """Returns this rank's shard of each optimizer state of a bucket. A frozen bucket has none."""
        buckets = self._model.trained_buckets
        return self._optimizer.state[buckets.index(bucket)] if self._optimizer and bucket in buckets else {}

    def _chunks(self, bucket: Bucket, shard: Tensor, names: Collection[str]) -> Iterator[Chunk]:
        # A shared bucket may also hold parameters of the model that owns it, under the same names.
        mine = {slot.name for slot in bucket.slots if self._model.parameters.get(slot.name) is slot.parameter}
        return (chunk for chunk in shard_chunks(WEIGHTS, bucket, shard) if chunk.name in mine and chunk.name in names)

    def weight_chunks(self, names: Collection[str], most_precise: bool = False) -> Iterator[Chunk]:
        """Yields this rank's chunks of the named weights. With `most_precise`, they are the master weights, if any."""
        for bucket in self._model.buckets:
            if not bucket.is_replica:
                shard = self._master(bucket) if most_precise else bucket.own_weights
                yield from self._chunks(bucket, shard, names)

    def _master(self, bucket: Bucket) -> Tensor:
        return self._state_of(bucket).get(MASTER, bucket.own_weights)

    def changing_chunks(self) -> Iterator[Chunk]:
        """Yields the chunks of all that training changes. With LoRA, that leaves out the frozen base."""
        yield from self.weight_chunks(self._model.own_names)
        for bucket in self._model.trained_buckets:
            if not bucket.is_replica:
                for name, shard in self._state_of(bucket).items():
                    yield from shard_chunks(f"optimizer.{name}", bucket, shard)
        if self._mesh.stage.rank == 0:
            yield from self.buffer_chunks()
        if self._mesh.rank == 0 and self._optimizer:
            yield from _plug_in_marker(self._optimizer.cfg)

    def base_chunks(self) -> list[Chunk]:
        return list(self.weight_chunks(self._model.base_names))

    def buffer_chunks(self) -> Iterator[Chunk]:
        return (whole_chunk(name, buffer) for name, buffer in self._model.buffers().items())

    def base_fingerprint(self) -> str:
        """Returns a checksum of the frozen weights that does not depend on the layout or the precision.

        It tells bases apart, and is no defence against forgery. Every rank must call it.
        """
        sums: Counter[str] = Counter()
        for bucket in (bucket for bucket in self._model.buckets if not bucket.is_replica):
            for chunk in self._chunks(bucket, bucket.own_weights, self._model.base_names):
                if (key := (chunk.name, chunk.offsets)) not in bucket.checksums:
                    bucket.checksums[key] = int(chunk.values.bfloat16().view(torch.int16).sum())
                sums[chunk.name] += bucket.checksums[key]
        names = sorted(self._outline.base_shapes.keys() - self._outline.adapter_shapes.keys())
        totals = self._mesh.sum(torch.tensor([sums[name] for name in names], device=self._mesh.device)).tolist()
        return hashlib.sha256(repr(list(zip(names, totals, strict=True))).encode()).hexdigest()[:16]

    @torch.no_grad()
    def load_weights(self, names: Collection[str], read_into: ReadInto) -> None:
        """Fills the named weights with `read_into`, and all-gathers them.

        They are read into the master weights if there are any, so that those get the source's full precision.
        """
        buckets = self._model.unshared_buckets
        with self._mesh.sync_errors():
            read_into(chunk for bucket in buckets for chunk in self._chunks(bucket, self._master(bucket), names))
        for bucket in buckets:
            bucket.own_weights.copy_(self._master(bucket))
            bucket.checksums.clear()
        gather_weights(buckets)
        finish_gathers(buckets)

    def _keys_that_may_differ_from(self, parent: Manifest) -> tuple[str, ...]:
        """Returns the keys of the architecture that a model may change if it takes only the weights of `parent`."""
        cfg = self._cfg
        keys = ["mtp", *(key for key in WEIGHTLESS_KEYS if is_set(cfg, key))]
        if parent.base is None:  # it has no adapter
            keys.append("lora")
            if cfg.lora and cfg.lora.adapter and parent.model_cfg["tie_embeddings"]:
                keys.append("tie_embeddings")
        if cfg.value_head and not parent.model_cfg.get("value_head"):
            keys += ["value_head", "tie_embeddings"]
        return tuple(keys)

    def load(self, checkpoint: Checkpoint, weights_only: bool) -> None:
        """Loads a checkpoint that any layout has saved. Every check comes before the first weight changes."""
        folder, manifest = checkpoint
        optimizer = None if weights_only else self._optimizer
        is_only_a_base = weights_only and manifest.base is None
        fingerprint = self.base_fingerprint() if self._model.shares_base else None
        with self._mesh.sync_errors():
            may_differ = self._keys_that_may_differ_from(manifest) if weights_only else ()
            manifest.require_architecture(self._cfg, folder, may_differ)
            if optimizer:
                require_same_optimizer(checkpoint, optimizer.cfg)
            if fingerprint and (manifest.base or {}).get("fingerprint") != fingerprint:
                raise CheckpointError(
                    f"{folder} is not of the base that this adapter shares", advice="load it into a model of its own"
                )
            reader = CheckpointReader(checkpoint)
        names = self._model.names_without_adapters if is_only_a_base else set(self._model.parameters)
        saved = reader.outline.cfg.mtp_layers
        own = self._cfg.mtp_layers
        if saved != own and self._mesh.rank == 0:
            fate = "the others are left out" if len(saved) > len(own) else "the others start from the seed"
            logger.info("%s has %d layers of model_cfg.mtp, and this model %d; %s", folder, len(saved), len(own), fate)
        new_layers = range(saved.stop, own.stop)
        names = {name for name in names if layer_of(name) not in new_layers}
        if not reader.outline.cfg.value_head:  # a value head that this model adds is initialised from the seed
            names.discard(VALUE_WEIGHT)
        self.load_weights(names, reader.read_into)
        with self._mesh.sync_errors():
            reader.read_into(chunk for chunk in self.buffer_chunks() if layer_of(chunk.name) not in new_layers)
            if optimizer:
                reader.read_into(
                    chunk
                    for bucket in self._model.trained_buckets
                    for name, moment in self._state_of(bucket).items()
                    if name != MASTER
                    for chunk in shard_chunks(f"optimizer.{name}", bucket, moment)
                )
                optimizer.updates = manifest.updates


def _plug_in_marker(cfg: OptimConfig) -> Iterator[Chunk]:
    """Yields a chunk whose group names the optimizer plug-in, if there is one. One rank writes it.

    A checkpoint's groups of tensors tell which optimizer wrote it, but a plug-in may have no state to be known by.
    """
    if cfg.optimizer:
        group = _PLUG_IN_GROUP_PREFIX + cfg.optimizer.tag
        yield Chunk(group, "marker", (1,), (0,), torch.zeros(1, dtype=torch.float32))


def require_same_optimizer(checkpoint: Checkpoint, cfg: OptimConfig) -> None:
    """Raises CheckpointError unless the checkpoint holds the state of the optimizer that `cfg` describes."""
    folder, groups = checkpoint.folder, checkpoint.manifest.groups
    if groups == [WEIGHTS]:
        raise CheckpointError(
            f"{folder} is of a frozen model, with no optimizer state", advice="pass weights_only=True"
        )
    tags = [group.removeprefix(_PLUG_IN_GROUP_PREFIX) for group in groups if group.startswith(_PLUG_IN_GROUP_PREFIX)]
    built_in = "muon" if f"optimizer.{MUON_MOMENTUM}" in groups else "adamw"
    saved_key, saved = ("optimizer", tags[0]) if tags else ("name", built_in)
    key, current = ("optimizer", cfg.optimizer.tag) if cfg.optimizer else ("name", cfg.name)
    advice = "or take only the weights, with checkpoint_cfg.init_from or weights_only=True"
    if (saved_key, saved) != (key, current):
        ours = current if key == saved_key else f"optim_cfg.{key}={current}"
        raise CheckpointError(
            f"{folder} holds the state of optim_cfg.{saved_key}={saved}, not {ours}",
            advice=f"keep that optimizer, {advice}",
        )
    if cfg.optimizer:
        prefix = f"optimizer.{saved}."
        names = tuple(group.removeprefix(prefix) for group in groups if group.startswith(prefix))
        if set(names) != set(cfg.optimizer.state):
            raise CheckpointError(
                f"{folder} is of another optim_cfg.optimizer={saved}: its state is {names} there and "
                f"{tuple(cfg.optimizer.state)} here",
                advice=f"keep those names, {advice}",
            )
