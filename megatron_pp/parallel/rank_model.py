"""This rank's part of a model: its stages, cut from the whole on the meta device, and the memory behind them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.cross_entropy import spare_rows
from megatron_pp.lora.inject import adapter_names, inject_lora, is_adapter
from megatron_pp.model.backends import use_kernels
from megatron_pp.model.float16_module import Float16Module
from megatron_pp.model.moe import Router
from megatron_pp.model.shard import Shards
from megatron_pp.parallel.buckets import Bucket, make_buckets
from megatron_pp.parallel.context_parallel import shard_sequence
from megatron_pp.parallel.expert_parallel import shard_experts
from megatron_pp.parallel.stage_split import Layout, build_stages
from megatron_pp.parallel.tensor_parallel import shard_tensors


class RankModel:
    def __init__(
        self,
        cfg: MegatronPPModelConfig,
        layout: Layout,
        mesh: Mesh,
        kernels: Mapping[str, Any],
        trains: bool,
        lender: "RankModel | None",
        kept_apart: Callable[[str], bool],
    ) -> None:
        """With a `lender`, the frozen base is that model's own tensors. New weights start as zeros.

        Parameters whose names are `kept_apart` share no bucket with the others.
        """
        self.layout = layout
        self.decoders = build_stages(cfg, layout, mesh.pp_rank)
        self.shards: Shards = {}
        for decoder in self.decoders.values():
            if cfg.lora:
                with torch.device("meta"):
                    inject_lora(decoder, cfg)
        for decoder in self.decoders.values():
            shard_sequence(decoder, mesh)
            shard_tensors(decoder, cfg, mesh, self.shards)
            shard_experts(decoder, mesh, self.shards)
            use_kernels(decoder, kernels)
            if decoder.is_last:
                decoder.head.spare_rows = spare_rows(len(decoder.head.weight))
        self.own_names = set(self._named_parameters())
        """With LoRA, those of the adapter, and the rest is the base. Without, all."""
        if cfg.lora:
            self.own_names = {name for decoder in self.decoders.values() for name in adapter_names(decoder, cfg)}
        self.base_names = self._named_parameters().keys() - self.own_names
        self.stages = {
            number: Float16Module(
                decoder if trains else decoder.requires_grad_(False), cfg.params_dtype, cfg.fp32_output
            )
            for number, decoder in self.decoders.items()
        }
        self.shares_base = lender is not None
        shared = self._borrow_base(lender) if lender else []
        unshared = self.own_names if lender else self.own_names | self.base_names
        self.unshared_buckets = make_buckets(list(self.decoders.values()), unshared, self.shards, cfg, mesh, kept_apart)
        self.trained_buckets = [bucket for bucket in self.unshared_buckets if bucket.is_trained]
        self.buckets = self.unshared_buckets + shared
        self.parameters = self._named_parameters()
        self.names_without_adapters = {name for name in self.parameters if not is_adapter(name)}
        for module in (module for decoder in self.decoders.values() for module in decoder.modules()):
            if isinstance(module, Router):
                module.selection_bias = nn.Buffer(torch.zeros_like(module.selection_bias, device=mesh.device))
        if lender:
            self._copy_from(lender)

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for decoder in self.decoders.values() for name, parameter in decoder.named_parameters()}

    def buffers(self) -> dict[str, Tensor]:
        return {name: buffer for decoder in self.decoders.values() for name, buffer in decoder.named_buffers()}

    def _borrow_base(self, lender: "RankModel") -> list[Bucket]:
        lent = {
            id(parameter): lender.parameters[name]
            for name, parameter in self._named_parameters().items()
            if name in self.base_names
        }
        for module in (module for decoder in self.decoders.values() for module in decoder.modules()):
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, lent.get(id(parameter), parameter))
        return [bucket for bucket in lender.buckets if not bucket.is_trained]

    @torch.no_grad()
    def _copy_from(self, lender: "RankModel") -> None:
        for name in self.own_names & self.names_without_adapters:
            self.parameters[name].copy_(lender.parameters[name])
        lent_buffers = lender.buffers()
        for name, buffer in self.buffers().items():
            buffer.copy_(lent_buffers[name])
