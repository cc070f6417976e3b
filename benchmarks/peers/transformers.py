"""Runs transformers' layers as peers on several ranks: under DDP, FSDP2, and stock torch.distributed.pipelining.

"Compiled" means each layer, the head and the loss. A pipeline gets our best split into whole layers for the same
schedule, which counts the head.
"""

import argparse
import contextlib
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from harness.trainers import OPTIM, PeerSetting, TimedTrainer, fused_adamw, transformers_model, workload
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from megatron_pp import MegatronPPModelConfig, ParallelConfig
from megatron_pp.device.accelerator import to_device
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory
from megatron_pp.parallel.partition.pipeline_stages import whole_layer_layout

SCHEDULES = {
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zbv": pipelining.ScheduleZBVZeroBubble,
}


def pipelined(cfg: MegatronPPModelConfig, pp: int, schedule: str) -> MegatronPPModelConfig:
    return replace(cfg, parallel=ParallelConfig(pp=pp, schedule=schedule if pp > 1 else "auto")).resolved()


def split_for(args: argparse.Namespace, cfg: MegatronPPModelConfig, schedule: str) -> list[range]:
    cfg = pipelined(cfg, args.pp, schedule)
    return whole_layer_layout(cfg, workload(args), Inventory(Outline(cfg))).layers


def targets_of(ids: Tensor) -> Tensor:
    return nn.functional.pad(ids[:, 1:], (0, 1), value=NO_TARGET)


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET)


class Stage(nn.Module):
    """Pipeline stage `number` of a transformers model. It maps ids or hidden states to hidden states or logits."""

    def __init__(self, model: Any, split: list[range], number: int, setting: PeerSetting) -> None:
        super().__init__()
        self.setting, self.rotary = setting, model.model.rotary_emb
        self.embedding = model.model.embed_tokens if number == 0 else nn.Identity()
        self.layers = nn.ModuleList(model.model.layers[layer] for layer in split[number])
        self.head = nn.Sequential(model.model.norm, model.lm_head) if number == len(split) - 1 else None
        if setting.compiled:
            for layer in self.layers:
                layer.compile()
        self.run_head = torch.compile(_call) if setting.compiled else _call

    def forward(self, x: Tensor) -> Tensor:
        with self.setting.autocast(x.device):
            hidden = self.embedding(x)
            rotation = self.rotary(hidden, torch.arange(x.shape[1], device=x.device)[None])
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=rotation)  # with no mask, its attention is causal
            return hidden if self.head is None else self.run_head(self.head, hidden)


def _call(module: nn.Module, x: Tensor) -> Tensor:
    return module(x)


class _DataParallel(TimedTrainer):
    """A data-parallel peer, whose ranks share out the micro-batches."""

    def __init__(self, args: argparse.Namespace, cfg: MegatronPPModelConfig, setting: PeerSetting) -> None:
        super().__init__(args)
        model = transformers_model(cfg, setting).train()
        if setting.compiled:
            for module in (*model.model.layers, model.model.norm):
                module.compile()
            model.loss_function = torch.compile(model.loss_function)
        self.ranks, self.setting = dist.get_world_size(), setting
        self.model = self.wrap(model)
        self.parameters = list(model.parameters())
        self.optimizer = fused_adamw(self.parameters)

    def wrap(self, model: Any) -> nn.Module:
        raise NotImplementedError

    def backward(self, ids: Tensor, weight: float, is_last: bool) -> Tensor:
        """Runs one micro-batch's forward and backward, and returns its weighted loss."""
        raise NotImplementedError

    def train(self, batches: list[Tensor]) -> float:
        mine, total = batches[dist.get_rank() :: self.ranks], torch.zeros((), device=self.device)
        for number, batch in enumerate(mine, 1):
            total += self.backward(to_device(batch, self.device), 1 / len(mine), number == len(mine))
        nn.utils.clip_grad_norm_(self.parameters, OPTIM.clip_grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        dist.all_reduce(total)
        return total.item() / self.ranks


class Ddp(_DataParallel):
    """PyTorch's DDP, which reduces the gradients during the last backward."""

    def wrap(self, model: Any) -> nn.Module:
        model = model.to(self.device)
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if self.ranks > 1 else model

    def backward(self, ids: Tensor, weight: float, is_last: bool) -> Tensor:
        with self.model.no_sync() if self.ranks > 1 and not is_last else contextlib.nullcontext():
            with self.setting.autocast(self.device):
                loss = self.model(input_ids=ids, labels=ids).loss * weight
            loss.backward()
        return loss.detach()


class Fsdp(_DataParallel):
    """PyTorch's FSDP2, which reduces the gradients after every micro-batch.

    Each layer is an FSDP unit, as are the embedding and the head. `autocast` stands for FSDP's own mixed precision:
    fp32 shards and reductions, and bf16 all-gathers and matmuls.
    """

    def wrap(self, model: Any) -> nn.Module:
        is_mixed = self.setting.precision == "autocast"
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if is_mixed else MixedPrecisionPolicy()
        mesh = init_device_mesh(self.device.type, (self.ranks,))
        for unit in (model.model.embed_tokens, *model.model.layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        return model

    def backward(self, ids: Tensor, weight: float, is_last: bool) -> Tensor:
        loss = self.model(input_ids=ids, labels=ids).loss * weight
        loss.backward()
        return loss.detach()


class StockPipeline(TimedTrainer):
    def __init__(
        self, args: argparse.Namespace, cfg: MegatronPPModelConfig, setting: PeerSetting, schedule: str
    ) -> None:
        super().__init__(args)
        rank, split = dist.get_rank(), split_for(args, cfg, schedule)
        last = len(split) - 1
        numbers = [rank, last - rank] if schedule == "zbv" else range(rank, last + 1, dist.get_world_size())
        self.has_first, self.has_last = 0 in numbers, last in numbers
        model = transformers_model(cfg, setting).train()
        modules = {number: Stage(model, split, number, setting).to(self.device) for number in numbers}
        self.parameters = [parameter for module in modules.values() for parameter in module.parameters()]
        self.optimizer = fused_adamw(self.parameters)

        def like(*width: int, dtype: torch.dtype) -> tuple[Tensor]:
            shape = (args.micro_batch_size, args.seq_len, *width)
            return (torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point),)

        ids, hidden = like(dtype=torch.int64), like(cfg.hidden_size, dtype=setting.dtype)
        logits = like(cfg.sizes.vocab, dtype=torch.float32 if setting.precision == "float32" else torch.bfloat16)
        stages = [
            pipelining.PipelineStage(
                module,
                number,
                len(split),
                self.device,
                input_args=hidden if number else ids,
                output_args=logits if number == last else hidden,
            )
            for number, module in modules.items()
        ]
        loss = torch.compile(mean_loss) if setting.compiled else mean_loss
        self.schedule = SCHEDULES[schedule](
            stages if len(stages) > 1 else stages[0],
            args.micro_batches,
            loss_fn=lambda logits, targets: loss(logits, targets) / args.micro_batches,
            scale_grads=False,  # spares it a pass over the gradients
        )

    def train(self, batches: list[Tensor]) -> float | None:
        ids, losses = to_device(torch.cat(batches), self.device), []
        first = (ids,) if self.has_first else ()
        last = {"target": targets_of(ids), "losses": losses} if self.has_last else {}
        self.schedule.step(*first, **last, return_outputs=False)
        squared_norm = nn.utils.get_total_norm([parameter.grad for parameter in self.parameters]).float() ** 2
        dist.all_reduce(squared_norm)
        nn.utils.clip_grads_with_norm_(self.parameters, OPTIM.clip_grad, squared_norm.sqrt())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).sum().item() if self.has_last else None
