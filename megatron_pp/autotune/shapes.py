"""Finds the shapes that a run's kernels will see, from one block of each kind as the parallel layout shards it."""

import torch

from megatron_pp.autotune.table import TABLE
from megatron_pp.config.kernels import AUTO
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.problem import Shapes
from megatron_pp.model.mixers.attention_core import AttentionCore
from megatron_pp.model.mixers.delta_core import DeltaCore
from megatron_pp.model.modules.layers import GroupedLinear, Linear, RMSNorm
from megatron_pp.model.moe.expert_matmuls import adapters_have_dropout, fused_matmuls, grouped_matmuls
from megatron_pp.model.moe.experts import Experts
from megatron_pp.outline import Outline
from megatron_pp.parallel.model_parallel.tensor_parallel import shard_tensors
from megatron_pp.parallel.partition.pipeline_stages import Workload

_WITHOUT_A_WORKLOAD = Workload(seq_len=2048, micro_batches=1)


def shapes_of(
    cfg: MegatronPPModelConfig, workload: Workload | None, mesh: Mesh, outline: Outline | None = None
) -> Shapes:
    """Returns the shapes of one micro-batch's operations on one rank. It builds the blocks on the meta device."""
    workload = workload or _WITHOUT_A_WORKLOAD
    sizes = cfg.sizes
    moe = cfg.moe
    outline = outline or Outline(cfg)
    with torch.device("meta"):
        blocks = outline.stage(outline.distinct_layers, is_first=False, is_last=False)
    shard_tensors(blocks, mesh, {})
    norm_widths = [len(module.weight) for module in blocks.modules() if isinstance(module, RMSNorm)]

    def matrices(kind: type[Linear | GroupedLinear], trained: bool) -> tuple[tuple[int, int], ...]:
        found = (
            (module.weight.shape[-2], module.weight.shape[-1])
            for module in blocks.modules()
            if isinstance(module, kind) and (module.weight.requires_grad if trained else not module.is_adapter)
        )
        return tuple(dict.fromkeys(found))

    cores = [module for module in blocks.modules() if isinstance(module, AttentionCore)]
    experts = [module for module in blocks.modules() if isinstance(module, Experts)]
    is_fused = _fuses_experts(cfg, mesh.device) and not any(map(adapters_have_dropout, experts))
    grouped = (shapes for each in experts for shapes in grouped_matmuls(each, is_fused, cfg.fp8).values())
    fused = (fused_matmuls(each) for each in experts if is_fused)
    delta_cores = [module for module in blocks.modules() if isinstance(module, DeltaCore)]
    in_fp8 = (m for m in blocks.modules() if isinstance(m, Linear) and m.takes_fp8 and not m.is_adapter)
    tokens = max(1, workload.micro_batch_size * workload.seq_len // mesh.cp)
    dtype = to_dtype(cfg.params_dtype)
    return Shapes(
        dtype=dtype,
        hidden_state_dtype=torch.float32 if cfg.fp32_residual_connection else dtype,
        batch=workload.micro_batch_size,
        seq_len=workload.seq_len,
        attentions=tuple(dict.fromkeys(core.shape_on(mesh.tp, mesh.cp) for core in cores)),
        tokens=tokens,
        norm_widths=tuple(dict.fromkeys([sizes.hidden, *norm_widths])),
        linears=matrices(Linear, trained=False),
        trained_linears=matrices(Linear, trained=True),
        vocab=-(-sizes.vocab // mesh.tp),
        splits_vocab=mesh.tp > 1,
        experts=moe.num_experts // mesh.ep if moe else 0,
        top_k=moe.top_k if moe else 0,
        expert_rows=max(1, tokens // mesh.tp) * moe.top_k if moe else 0,
        expert_linears=matrices(GroupedLinear, trained=False),
        grouped=tuple(dict.fromkeys((shape, direction) for each in grouped for direction, shape in each.items())),
        fused_experts=tuple(dict.fromkeys((shape, direction) for each in fused for direction, shape in each.items())),
        fp8_linears=tuple(dict.fromkeys((linear.weight.shape[0], linear.weight.shape[1]) for linear in in_fp8)),
        delta_rules=tuple(dict.fromkeys(core.sizes_of_rank(mesh.tp, mesh.cp) for core in delta_cores)),
        has_z_loss=cfg.z_loss_coeff > 0,
        fp8_recipe=cfg.fp8_recipe,
    )


def _fuses_experts(cfg: MegatronPPModelConfig, device: torch.device) -> bool:
    """Returns whether the experts run as one fused operation.

    They do on a GPU in bf16, unless their matmuls are pinned to a kernel that has no epilogues.
    """
    kernels = cfg.kernels
    if cfg.fp8 and kernels.fp8_grouped.lower() != "bf16":
        return False
    if kernels.fused_experts.lower() != AUTO:
        return True
    has_epilogues = kernels.grouped.lower() in (AUTO, *TABLE["fused_experts"].kernels)
    return has_epilogues and device.type != "cpu" and to_dtype(cfg.params_dtype) == torch.bfloat16
