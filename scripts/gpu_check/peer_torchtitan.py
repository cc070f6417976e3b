"""Times torchtitan 0.2's own trainer on the work of scripts/profile_step.py. That release runs on torch 2.11.

It gets its fastest ordinary settings: compiled blocks and loss, bf16 for weights, gradients and AdamW's moments,
PyTorch's fused AdamW, and no activation checkpointing. benchmarks/peers/torchtitan.py is for release 0.3, whose
API differs.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from gpu_check.figures import cannot_run_here
from gpu_check.work import OPTIM, Work, argument_parser, time_steps, work_of
from megatron_pp.device.accelerator import backend_for, select_device

RELEASE = "0.2."
_NO_TARGET = -100


def model_args(work: Work) -> Any:
    cfg, sizes = work.cfg, work.cfg.sizes
    shared = {"dim": sizes.hidden, "n_layers": cfg.num_layers, "n_heads": sizes.heads, "n_kv_heads": sizes.groups}
    shared |= {"vocab_size": sizes.vocab, "norm_eps": cfg.norm_eps, "rope_theta": cfg.rope_theta}
    shared |= {"max_seq_len": work.workload.seq_len}
    if not cfg.moe:
        from torchtitan.models.llama3 import llama3_args

        # Its MLP's width is rounded up to a multiple of `multiple_of`, from a start that the multiplier makes tiny.
        return replace(llama3_args["8B"], **shared, ffn_dim_multiplier=0.01, multiple_of=sizes.ffn)
    from torchtitan.models.qwen3 import qwen3_args

    published = qwen3_args["30B-A3B"]
    experts = replace(published.moe_args, num_experts=cfg.moe.num_experts, top_k=cfg.moe.top_k)
    return replace(
        published, **shared, head_dim=sizes.head_dim, moe_inter_dim=cfg.moe.ffn_hidden_size, moe_args=experts
    )


def build_trainer(work: Work, fp8: str | None, on_cpu: bool, folder: str) -> Any:
    from torchtitan.config import JobConfig
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
    from torchtitan.train import Trainer

    spec = get_train_spec("qwen3" if work.cfg.moe else "llama3")
    no_files = {"build_tokenizer_fn": None, "build_dataloader_fn": None, "state_dict_adapter": None}
    register_train_spec("peer", replace(spec, model_args={"peer": model_args(work)}, **no_files))
    job = JobConfig()
    rows = work.workload.micro_batch_size
    job.job.dump_folder, job.model.name, job.model.flavor, job.debug.seed = folder, "peer", "peer", 0
    job.training = replace(
        job.training,
        local_batch_size=rows,
        global_batch_size=rows * work.workload.micro_batches,
        seq_len=work.workload.seq_len,
        max_norm=OPTIM.clip_grad,
        dtype="bfloat16",
    )
    job.optimizer = replace(
        job.optimizer,
        lr=OPTIM.lr,
        beta1=OPTIM.adam_beta1,
        beta2=OPTIM.adam_beta2,
        eps=OPTIM.adam_eps,
        weight_decay=OPTIM.weight_decay,
        implementation="fused",
    )
    job.lr_scheduler.warmup_steps, job.lr_scheduler.decay_ratio, job.metrics.log_freq = 0, 0.0, 1
    job.activation_checkpoint.mode = "none"
    job.compile.enable = not (on_cpu and (fp8 or work.cfg.moe))  # on a CPU, these two run only eagerly
    if fp8:
        job.model.converters, float8 = ["quantize.linear.float8"], job.quantize.linear.float8
        float8.recipe_name, float8.filter_fqns, float8.emulate = fp8, ["output"], on_cpu
    return Trainer(job)


def pretend_the_cpu_is_a_gpu(stack: contextlib.ExitStack) -> None:
    """Patches what needs a GPU: the device's name and memory statistics, and two ops of the MoE layer."""
    histc = torch.histc
    stack.enter_context(
        mock.patch("torch.histc", lambda values, **bins: histc(values.float(), **bins).to(values.dtype))
    )
    device = mock.MagicMock(**{"get_device_name.return_value": "CPU", "memory_stats.return_value": {}})
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1)
    with mock.patch.multiple(
        "torch._utils", _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: device
    ):
        import torchtitan.tools.utils  # noqa: F401 (it keeps the device that it finds at import)
    from torchtitan.models.moe import kernels

    stack.enter_context(mock.patch.object(kernels, "fill_indices_wrapper", kernels.fill_indices_cpu))


def emulate_fp8(stack: contextlib.ExitStack, recipe: str) -> None:
    """Forces torchao's FP8 emulation on.

    A CPU's FP8 matmul has no per-row scales, and torchtitan ignores its own `emulate` once a recipe is named.
    """
    from torchao.float8 import Float8LinearConfig

    emulated = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    stack.enter_context(mock.patch.object(Float8LinearConfig, "from_recipe_name", return_value=emulated))


def main() -> None:
    parser = argument_parser(__doc__, ["dense", "moe"])
    parser.add_argument("--fp8", choices=["tensorwise", "rowwise"], help="torchao's recipe for the blocks' linears")
    args = parser.parse_args()
    for module in ["torchtitan", "triton", "torchao"] if args.fp8 else ["torchtitan", "triton"]:
        if not importlib.util.find_spec(module):
            cannot_run_here(f"{module} is not installed")
    if not (release := importlib.metadata.version("torchtitan")).startswith(RELEASE):
        cannot_run_here(f"torchtitan {release} is installed, and this part is written for {RELEASE}x")
    work, device = work_of(args), select_device(0)
    if args.fp8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        cannot_run_here("this GPU has no FP8")
    with contextlib.ExitStack() as stack:
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group(backend_for(device), store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        if on_cpu := device.type == "cpu":
            pretend_the_cpu_is_a_gpu(stack)
        if on_cpu and args.fp8:
            emulate_fp8(stack, args.fp8)
        trainer = build_trainer(work, args.fp8, on_cpu, stack.enter_context(tempfile.TemporaryDirectory()))
        work.require_same_size(trainer.model_parts[0].parameters())
        losses: list[float] = []
        trainer.metrics_processor.log = lambda _step, loss, *_, **__: losses.append(loss)

        def step(batches: list[Tensor]) -> float:
            trainer.step += 1
            targets = [torch.nn.functional.pad(ids[:, 1:], (0, 1), value=_NO_TARGET) for ids in batches]
            trainer.train_step(iter([({"input": ids}, own) for ids, own in zip(batches, targets, strict=True)]))
            return losses[-1]

        time_steps(
            step, work, device, f"torchtitan {release}", fp8=bool(args.fp8), recipe=args.fp8, state_dtype="bfloat16"
        )


if __name__ == "__main__":
    main()
