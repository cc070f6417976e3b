"""The models that are rehearsed, and one training step of each."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from gpu_compile_check.binaries import catching_launches
from gpu_compile_check.counters import ShapeFromValues, StepCounters
from gpu_compile_check.fake_gpu import B200, H100, Watching, pretend_gpu
from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel, ParallelConfig, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides

READ_BACKS = {
    "passes.loss": "forward_backward returns the loss as a number, once the whole pass is queued",
    "sharded_optimizer._measure_gradients": "the norm decides on clipping, and on whether the step is skipped",
    "router_balance.finish_step": "the routers' statistics are reported once a step",
    "mesh.most_in_step": "ranks with split experts or `zero` agree on the count of micro-batches before a pass",
    "expert_parallel._counts": "NCCL takes the row counts of an all-to-all on the host, once a layer",
}
"""Where the host may wait for the card, and why."""


class Case(NamedTuple):
    recipe: str
    overrides: tuple[str, ...] = ()

    def model_and_tokens(self) -> tuple[MegatronPPModelConfig, int]:
        """One block of the recipe's model, with its embedding and head, and one of its sequences."""
        exp = load_recipe(self.recipe)
        exp.model_cfg = replace(exp.model_cfg, num_layers=1, parallel=ParallelConfig())
        return apply_overrides(exp, self.overrides).model_cfg, exp.data_cfg.seq_len


_VARIANTS = {"": (), "-lora": ("lora.rank=16",), "-recompute": ("recompute=full",), "-fp8": ("fp8=true",)}
_VARIANTS |= {f"-fp8-{recipe}": ("fp8=true", f"fp8_recipe={recipe}") for recipe in ("row", "mxfp8")}
_NO_DELTA = ("layer_types=[full_attention]", "linear_attention=None")
CASES = {
    f"{name}{suffix}": Case(recipe, overrides)
    for name, recipe in (("llama", "llama3_8b"), ("qwen", "qwen3_30b_a3b"))
    for suffix, overrides in _VARIANTS.items()
} | {
    "llama-tp2": Case("llama3_8b", ("parallel.tp=2",)),
    "llama-fp8-tp2": Case("llama3_8b", ("fp8=true", "parallel.tp=2")),
    "llama-fp8-zero3": Case("llama3_8b", ("fp8=true", "parallel.zero=3", "parallel.zero_ranks=8")),
    "qwen-fp8-ep8": Case("qwen3_30b_a3b", ("fp8=true", "parallel.ep=8")),
    "llama-zero3": Case("llama3_8b", ("parallel.zero=3", "parallel.zero_ranks=8", "offload=optimizer,activations")),
    "qwen-ep8": Case("qwen3_30b_a3b", ("parallel.ep=8",)),
    "qwen-triton": Case("qwen3_30b_a3b", ("kernels.grouped=triton", "kernels.grouped_weight_gradient=triton")),
    "odd-vocabulary": Case("llama3_8b", ("vocab_size=50257",)),
    "compiled-loss": Case("llama3_8b", ("kernels.loss=compiled",)),
    "z-loss": Case("llama3_8b", ("model_cfg.z_loss_coeff=1e-4",)),
    "compiled-z-loss": Case("llama3_8b", ("model_cfg.z_loss_coeff=1e-4", "kernels.loss=compiled")),
    "qwen3.5-delta": Case("qwen3_5_35b_a3b"),
    "qwen3.5-attention-tp4": Case("qwen3_5_35b_a3b", (*_NO_DELTA, "parallel.tp=4")),
    "gpt-oss": Case("gpt_oss_120b"),
    "deepseek-mtp-ep8": Case("deepseek_v3", ("moe.num_dense_layers=0", "mtp=true", "parallel.ep=8")),
    "glm": Case("qwen3_30b_a3b", ("family=glm4_moe", "qkv_bias=true", "moe.num_shared_experts=1")),
    "gemma3": Case("llama3_8b", ("family=gemma3", "rope_scaling=None")),
    "olmo3": Case("llama3_8b", ("family=olmo3",)),
}
SHORT_CASES = ("llama", "llama-lora", "qwen", "qwen-recompute", "qwen-fp8", "compiled-loss")


def rehearse(
    cfg: MegatronPPModelConfig, tokens: int, alter: Callable[[PackedModel], None] | None = None
) -> StepCounters:
    """One micro-batch and an update. `alter` may change the model first."""
    ranks = cfg.parallel.smallest_world_size
    gpu = B200 if cfg.fp8_recipe == "mxfp8" else H100
    even_rows = tokens * cfg.moe.top_k // ranks if cfg.moe else 0
    ledger = StepCounters(value_read_at=lambda place: even_rows if place.startswith("expert_parallel") else 1)
    with _job_of(ranks), pretend_gpu(ledger, gpu), catching_launches(ledger.add_own_kernel):
        model = PackedModel(cfg, OptimConfig())
        _name_the_parts(model.stages[0].module, ledger)
        if alter:
            alter(model)
        with Watching(ledger), contextlib.suppress(ShapeFromValues):  # it is on the ledger as a read-back
            model.forward_backward([torch.zeros(1, tokens, dtype=torch.int64)])
            ledger.part = "rest"
            model.optimizer_step()
    return ledger


@contextlib.contextmanager
def _job_of(ranks: int) -> Iterator[None]:
    """A model in a job with PyTorch's fake process group lives on the meta device."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def _name_the_parts(decoder: nn.Module, ledger: StepCounters) -> None:
    """Tells the ledger when the step enters and leaves the block, in each direction."""

    def enter(part: str) -> None:
        ledger.part = part

    def before(_block: nn.Module, args: tuple[Tensor, ...]) -> None:
        enter("block forward")
        if not args[0].is_leaf:  # a frozen embedding has no backward
            args[0].register_hook(lambda _: enter("rest"))

    def after(_block: nn.Module, _args: Any, output: Tensor) -> None:
        enter("loss")
        output.register_hook(lambda _: enter("block backward"))

    block = decoder.get_submodule("layers.0")
    block.register_forward_pre_hook(before, prepend=True)
    block.register_forward_hook(after)
