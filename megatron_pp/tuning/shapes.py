"""The shapes that a run's kernels will meet, read off one block of each kind as this layout cuts it."""

import math

import torch

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.problem import Shapes
from megatron_pp.lora.inject import inject_lora, is_adapter
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.layers import GroupedLinear, Linear
from megatron_pp.parallel.stage_split import Workload
from megatron_pp.parallel.tensor_parallel import shard_tensors

_WITHOUT_A_WORKLOAD = Workload(seq_len=2048, micro_batches=1)


def shapes_of(cfg: MegatronPPModelConfig, workload: Workload | None, mesh: Mesh) -> Shapes:
    workload, sizes, moe = workload or _WITHOUT_A_WORKLOAD, cfg.sizes, cfg.moe
    first_moe = moe.num_dense_layers if moe else 0
    with torch.device("meta"):
        blocks = Decoder(cfg, range(max(0, first_moe - 1), first_moe + 1), is_first=False, is_last=False)
        if cfg.lora:
            inject_lora(blocks, cfg)
    shard_tensors(blocks, cfg, mesh, {})

    def matrices(kind: type[Linear | GroupedLinear], trained: bool) -> tuple[tuple[int, int], ...]:
        found = (
            (module.weight.shape[-2], module.weight.shape[-1])
            for name, module in blocks.named_modules()
            if isinstance(module, kind)
            and (module.weight.requires_grad if trained else not is_adapter(f"{name}.weight"))
        )
        return tuple(dict.fromkeys(found))

    tokens = max(1, workload.micro_batch_size * workload.seq_len // mesh.cp)
    dtype = to_dtype(cfg.params_dtype)
    return Shapes(
        dtype=dtype,
        stream_dtype=torch.float32 if cfg.fp32_residual_connection else dtype,
        batch=workload.micro_batch_size,
        seq_len=workload.seq_len,
        heads=sizes.heads // (mesh.tp * mesh.cp),
        query_groups=math.lcm(sizes.groups // mesh.tp, mesh.cp) // mesh.cp,
        head_dim=sizes.head_dim,
        window=cfg.sliding_window,
        tokens=tokens,
        norm_widths=(sizes.hidden, *[sizes.head_dim] * cfg.qk_norm),
        linears=matrices(Linear, trained=False),
        trained_linears=matrices(Linear, trained=True),
        vocab=-(-sizes.vocab // mesh.tp),
        splits_vocab=mesh.tp > 1,
        experts=moe.num_experts // mesh.ep if moe else 0,
        expert_rows=max(1, tokens // mesh.tp) * moe.top_k if moe else 0,
        expert_linears=matrices(GroupedLinear, trained=False),
        trained_expert_linears=matrices(GroupedLinear, trained=True),
    )
