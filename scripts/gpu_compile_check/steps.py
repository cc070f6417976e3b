"""Lists the cases of the compile-only check, and runs one training step of a case on meta tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from gpu_compile_check.binaries import catching_launches
from gpu_compile_check.counters import ShapeFromValues, StepCounters
from gpu_compile_check.fake_gpu import B200, H100, CountingMode, pretend_gpu
from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel, ParallelConfig, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides

READ_BACKS = {
    "forward_backward.loss": "forward_backward returns the loss as a number, once the whole pass is queued",
    "distributed_optimizer._measure_gradients": "the norm decides on clipping, and on whether the step is skipped",
    "expert_load_balancing.finish_step": "the routers' statistics are reported once a step",
    "mesh.max_over_lockstep_ranks": "ranks under `ep` or `zero` agree on the number of micro-batches",
    "expert_parallel._counts": "NCCL takes the row counts of an all-to-all on the host, once a layer",
}
"""The functions in which the host may wait for the GPU, as `file_stem.function`, each with its reason."""


class Case(NamedTuple):
    recipe: str
    overrides: tuple[str, ...] = ()

    def model_and_tokens(self) -> tuple[MegatronPPModelConfig, int]:
        """Returns one block of the recipe's model, with its embedding and head, and its sequence length."""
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


@functools.cache
def count_case(name: str) -> tuple[StepCounters, int]:
    """Returns the counters of the case's step, and its number of tokens."""
    cfg, tokens = CASES[name].model_and_tokens()
    return count_step(cfg, tokens), tokens


def count_step(
    cfg: MegatronPPModelConfig, tokens: int, alter: Callable[[PackedModel], None] | None = None
) -> StepCounters:
    """Runs one micro-batch and an optimizer step, and returns the counters. `alter` may change the model first."""
    ranks = cfg.parallel.smallest_world_size
    gpu = B200 if cfg.fp8_recipe == "mxfp8" else H100
    even_rows = tokens * cfg.moe.top_k // ranks if cfg.moe else 0
    counters = StepCounters(value_read_at=lambda place: even_rows if place.startswith("expert_parallel") else 1)
    with _job_of(ranks), pretend_gpu(counters, gpu), catching_launches(counters.add_own_kernel):
        model = PackedModel(cfg, OptimConfig())
        _name_the_parts(model.stages[0].module, counters)
        if alter:
            alter(model)
        with CountingMode(counters), contextlib.suppress(ShapeFromValues):  # it is counted as a read-back
            model.forward_backward([torch.zeros(1, tokens, dtype=torch.int64)])
            counters.part = "rest"
            model.optimizer_step()
    return counters


@contextlib.contextmanager
def _job_of(ranks: int) -> Iterator[None]:
    """Joins a job of PyTorch's fake process group, in which a model lives on the meta device."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def _name_the_parts(decoder: nn.Module, counters: StepCounters) -> None:
    """Tells the counters when the step enters and leaves the block, in each direction."""

    def enter(part: str) -> None:
        counters.part = part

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
