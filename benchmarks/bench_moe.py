"""Trains one Qwen3-MoE in full and with each kind of expert LoRA, against transformers and peft.

The peers run under each of their expert implementations and precisions that a short trial finds competitive, and in
bf16 also compiled. Full training and `per_projection` are also compared with their floor, the lower bound of
harness/floor.py. The short form leaves out the PErFT adapters, and all but the peers' fastest eager setting with
`grouped_mm`.
"""

from dataclasses import replace

from harness.common import Remote, hardware
from harness.floor import floor
from harness.trainers import (
    PRECISIONS,
    Ours,
    PeerSetting,
    Transformers,
    competitive,
    model_config,
    parse_arguments,
    print_ratio,
    time_in_turns,
)

from megatron_pp import LoRAConfig, MoEConfig


def main() -> None:
    sizes = {"vocab": 8000, "experts": 64, "top-k": 8, "expert-width": 96, "rank": 16}
    args = parse_arguments(
        __doc__, sizes | {"micro-batch-size": 1, "micro-batches": 2}, {"layers": 2, "expert-width": 192}
    )
    print(f"{hardware()}\n{vars(args)}")
    full = model_config(
        args,
        qk_norm=True,
        moe=MoEConfig(num_experts=args.experts, top_k=args.top_k, ffn_hidden_size=args.expert_width, aux_loss_coeff=0),
    )
    adapted = {
        mode: replace(full, lora=LoRAConfig(rank=args.rank, target_modules=["experts"], moe_lora_mode=mode))
        for mode in (["per_projection"] if args.short else ["per_projection", "perft_e", "perft_s"])
    }
    trainers = {f"megatron_pp {name}": Remote(Ours, args, cfg) for name, cfg in ({"full": full} | adapted).items()}
    floors = {"full": full, "per_projection": adapted["per_projection"]}
    trainers |= {f"floor {name}": floor(args, cfg) for name, cfg in floors.items()}
    settings = competitive(args, full, [PeerSetting(precision, experts="grouped_mm") for precision in PRECISIONS])
    if not args.short:
        others = [replace(each, experts=kind) for each in settings for kind in ("eager", "batched_mm")]
        settings = competitive(args, full, settings + others)
        # PyTorch compiles `grouped_mm` only in bf16.
        settings += [
            replace(each, compiled=True) for each in settings if each == PeerSetting("bfloat16", False, "grouped_mm")
        ]
    for setting in settings:
        trainers[f"transformers {setting}"] = Remote(Transformers, args, full, setting)
        trainers[f"peft {setting}"] = Remote(Transformers, args, adapted["per_projection"], setting)
    speeds = time_in_turns(trainers, args.steps)
    print_ratio(speeds, "megatron_pp full", "transformers")
    for mode in adapted:
        print_ratio(speeds, f"megatron_pp {mode}", "peft")
    for name in floors:
        print_ratio(speeds, f"megatron_pp {name}", f"floor {name}")


if __name__ == "__main__":
    main()
