"""This rank's part of a model: its pipeline stages, sharded on the meta device and then given memory in buckets."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import TrainingError
from megatron_pp.families.build import build_layer
from megatron_pp.kernels.loss.cross_entropy import spare_rows
from megatron_pp.kernels.selection import Winners
from megatron_pp.model.block import Compile
from megatron_pp.model.float16_module import Float16Module
from megatron_pp.model.initialize import LocalShard, copy_constructed_values, initialize
from megatron_pp.model.kernel_assignment import use_kernels
from megatron_pp.model.shard import Shards, shard_of
from megatron_pp.outline import Outline
from megatron_pp.parallel.model_parallel.context_parallel import shard_sequence
from megatron_pp.parallel.model_parallel.expert_parallel import shard_experts
from megatron_pp.parallel.model_parallel.tensor_parallel import shard_tensors
from megatron_pp.parallel.partition.pipeline_stages import Layout, build_stages
from megatron_pp.parallel.zero.bucketing import BucketKind, make_buckets
from megatron_pp.parallel.zero.buckets import Bucket, buckets_by_parameter
from megatron_pp.parallel.zero.fsdp import ShardedBucket
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, shard_chunks


class RankModel:
    """The stages that this rank runs, with their parameters, buffers and buckets."""

    def __init__(
        self,
        outline: Outline,
        layout: Layout,
        mesh: Mesh,
        kernels: Mapping[str, Winners],
        trains: bool,
        base_model: "RankModel | None",
        bucket_kind: BucketKind,
    ) -> None:
        """Builds the stages, whose new weights start as zeros. With a `base_model`, they share its frozen tensors."""
        cfg = outline.cfg
        self.outline = outline
        self.layout = layout
        self.kernels = kernels
        """The kernels that the layers and the optimizer use, by operation."""
        self.decoders = build_stages(outline, layout, mesh.pp_rank)
        self.shards: Shards = {}
        for decoder in self.decoders.values():
            shard_sequence(decoder, mesh)
            shard_tensors(decoder, mesh, self.shards)
            shard_experts(decoder, mesh, self.shards)
            use_kernels(decoder, kernels, mesh.tp, mesh.cp)
            if decoder.has_head:
                decoder.head.spare_rows = spare_rows(len(decoder.head.weight))
        names = set(self._named_parameters())
        self.own_names = names & outline.adapter_shapes.keys() if cfg.lora else names
        """The names of the adapter's parameters with LoRA, and of all parameters without it."""
        self.base_names = names - self.own_names
        self.names_without_adapters = names & outline.base_shapes.keys()
        self.stages = {
            number: Float16Module(
                decoder if trains else decoder.requires_grad_(False), cfg.params_dtype, cfg.fp32_output
            )
            for number, decoder in self.decoders.items()
        }
        self.shares_base = base_model is not None
        shared = self._share_base(base_model) if base_model else []
        unshared = self.own_names if base_model else names
        self.unshared_buckets = make_buckets(
            self.decoders, layout.sublayers, unshared, self.shards, cfg, mesh, bucket_kind
        )
        self.trained_buckets = [bucket for bucket in self.unshared_buckets if bucket.is_trained]
        self.buckets = self.unshared_buckets + shared
        self.parameters = self._named_parameters()
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, torch.zeros_like(buffer, device=mesh.device))
        if base_model:
            self._copy_from(base_model)

    def initialize(self, names: Collection[str], seed: int) -> None:
        """Gives these parameters their first values, and the buffers theirs unless the base is another model's."""
        cfg = self.outline.cfg
        bucket_of = buckets_by_parameter(self.buckets)

        def held(parameter: nn.Parameter) -> LocalShard:
            shard = shard_of(parameter, self.shards)
            bucket = bucket_of[parameter]
            if not isinstance(bucket, ShardedBucket):
                return LocalShard(shard.shape, shard.locate(parameter))
            name = next(slot.name for slot in bucket.slots if slot.parameter is parameter)
            chunks = shard_chunks(WEIGHTS, bucket, bucket.own_weights)
            return LocalShard(shard.shape, ((chunk.offsets, chunk.values) for chunk in chunks if chunk.name == name))

        for decoder in self.decoders.values():
            initialize(decoder, cfg, seed, held, names)
            if not self.shares_base:
                copy_constructed_values(decoder, functools.partial(build_layer, cfg), seed, held, names)

    def whole_parameters(self, names: Collection[str]) -> Iterator[tuple[str, nn.Parameter]]:
        """Yields the named parameters with their values.

        Under FSDP they are all-gathered one unit at a time, so all replicas must iterate to the end.
        """
        bucket_of = buckets_by_parameter(self.buckets)
        wanted = [(name, bucket_of[parameter]) for name, parameter in self.parameters.items() if name in names]
        for _, of_unit in itertools.groupby(wanted, key=lambda pair: pair[1].unit):
            values: dict[Bucket, dict[str, nn.Parameter]] = {}
            for name, bucket in of_unit:
                values[bucket] = values.get(bucket) or bucket.whole_parameters()
                yield name, values[bucket][name]

    def require_same_trained_weights(self) -> None:
        """Raises if a parameter's `requires_grad` has changed.

        Buckets and optimizer state were laid out for the value that it had when the model was built.
        """
        for bucket in self.buckets:
            for slot in bucket.slots:
                if slot.parameter.requires_grad != bucket.is_trained:
                    raise TrainingError(
                        f"{slot.name} was given requires_grad={not bucket.is_trained}, but which weights train is "
                        "fixed when a model is built",
                        advice="set it back. To train only some, use model_cfg.lora with target_modules and "
                        "modules_to_save, or freeze a parameter in the plug-in that builds it",
                    )

    def compile_with(self, compile: Compile) -> None:
        for decoder in self.decoders.values():
            for _, layer in decoder.blocks():
                layer.compile_with(compile)

    def modules(self) -> Iterator[nn.Module]:
        return (module for decoder in self.decoders.values() for module in decoder.modules())

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for decoder in self.decoders.values() for name, parameter in decoder.named_parameters()}

    def buffers(self) -> dict[str, Tensor]:
        return {name: buffer for decoder in self.decoders.values() for name, buffer in decoder.named_buffers()}

    def _share_base(self, base_model: "RankModel") -> list[Bucket]:
        """Puts the base model's parameters in place of this one's frozen ones, and returns their buckets."""
        theirs = {
            id(parameter): base_model.parameters[name]
            for name, parameter in self._named_parameters().items()
            if name in self.base_names
        }
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, theirs.get(id(parameter), parameter))
        return [bucket for bucket in base_model.buckets if not bucket.is_trained]

    @torch.no_grad()
    def _copy_from(self, base_model: "RankModel") -> None:
        """Copies the base model's buffers, and those of its weights that the adapter trains in full."""
        slots = {slot.name: (bucket, slot) for bucket in self.unshared_buckets for slot in bucket.slots}
        for name, values in base_model.whole_parameters(self.own_names & self.names_without_adapters):
            bucket, slot = slots[name]
            bucket.fill(slot, values)
        theirs = base_model.buffers()
        for name, buffer in self.buffers().items():
            buffer.copy_(theirs[name])
