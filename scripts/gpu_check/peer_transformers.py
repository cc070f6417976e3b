"""Times transformers with Liger's kernels, and peft for LoRA, on the work of scripts/profile_step.py.

It gets its fastest ordinary settings: bf16 for weights, adapters, gradients and AdamW's moments, PyTorch's fused AdamW,
cuDNN's attention where that runs, and no activation checkpointing. Where Liger cannot run, as on a CPU, it runs
without it and says so.
"""

import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_check.figures import cannot_run_here
from gpu_check.work import OPTIM, Work, argument_parser, time_steps, work_of
from megatron_pp.device.accelerator import select_device, to_device
from megatron_pp.families.registry import config_for

_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def can_use_liger(device: torch.device) -> bool:
    return device.type == "cuda" and all(map(importlib.util.find_spec, ["liger_kernel", "triton"]))


def build_model(work: Work, device: torch.device, with_liger: bool) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(**config_for(work.cfg), use_cache=False)
    if with_liger:
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{config.model_type}")()
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.ndim == 3:  # transformers does not know how to initialise Liger's experts
            torch.nn.init.normal_(parameter, std=config.initializer_range)
    if lora := work.cfg.lora:
        import peft

        adapters = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return model.train()


def main() -> None:
    args = argument_parser(__doc__, ["dense", "moe", "lora"]).parse_args()
    work, device = work_of(args), select_device(0)
    if work.cfg.lora and not importlib.util.find_spec("peft"):
        cannot_run_here("peft is not installed")
    with_liger = can_use_liger(device)
    model = build_model(work, device, with_liger)
    work.require_same_size(model.parameters())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    betas = OPTIM.adam_beta1, OPTIM.adam_beta2
    optimizer = torch.optim.AdamW(trained, OPTIM.lr, betas, OPTIM.adam_eps, OPTIM.weight_decay, fused=True)

    def step(batches: list[Tensor]) -> float:
        total = torch.zeros((), device=device)
        for batch in batches:
            ids = to_device(batch, device)
            with sdpa_kernel(_ATTENTION, set_priority=True):
                loss = model(input_ids=ids, labels=ids).loss / len(batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, OPTIM.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    trainer_name = "transformers with Liger" if with_liger else "transformers without Liger"
    time_steps(step, work, device, trainer_name, state_dtype="bfloat16")


if __name__ == "__main__":
    main()
