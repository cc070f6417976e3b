"""Trains one dense model with megatron_pp and with transformers, eager and compiled; prints speed and memory."""

from bench_common import Remote, hardware
from bench_contenders import (
    Ours,
    PeerSetting,
    Transformers,
    competitive_precisions,
    model_config,
    parse_arguments,
    print_ratio,
    race,
)


def main() -> None:
    args = parse_arguments(__doc__, {"vocab": 32000, "micro-batch-size": 1, "micro-batches": 4})
    print(f"{hardware()}\n{vars(args)}")
    cfg = model_config(args)
    contenders = {"megatron_pp": Remote(Ours, args, cfg)}
    for precision in competitive_precisions(args, cfg):
        for setting in (PeerSetting(precision), PeerSetting(precision, compiled=True)):
            contenders[f"transformers {setting}"] = Remote(Transformers, args, cfg, setting)
    speeds = race(contenders, args.steps)
    print_ratio(speeds, "megatron_pp", "transformers eager")
    print_ratio(speeds, "megatron_pp", "transformers compiled")


if __name__ == "__main__":
    main()
