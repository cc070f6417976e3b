"""Trains one dense model with megatron_pp and with transformers, eager and compiled; prints speed and memory.

Both are also compared with the floor, the lower bound of harness/floor.py. The short form has only compiled
transformers, in its fastest precision.
"""

from harness.common import Remote, hardware
from harness.floor import floor
from harness.trainers import (
    Ours,
    PeerSetting,
    Transformers,
    competitive_precisions,
    model_config,
    parse_arguments,
    print_ratio,
    time_in_turns,
)


def main() -> None:
    args = parse_arguments(__doc__, {"vocab": 32000, "micro-batch-size": 1, "micro-batches": 4}, {"micro-batches": 2})
    print(f"{hardware()}\n{vars(args)}")
    cfg = model_config(args)
    trainers = {"megatron_pp": Remote(Ours, args, cfg), "floor": floor(args, cfg)}
    for precision in competitive_precisions(args, cfg):
        for compiled in [True] if args.short else [False, True]:
            setting = PeerSetting(precision, compiled)
            trainers[f"transformers {setting}"] = Remote(Transformers, args, cfg, setting)
    speeds = time_in_turns(trainers, args.steps)
    if not args.short:
        print_ratio(speeds, "megatron_pp", "transformers eager")
    print_ratio(speeds, "megatron_pp", "transformers compiled")
    print_ratio(speeds, "megatron_pp", "floor")
    print_ratio(speeds, "floor", "transformers compiled")


if __name__ == "__main__":
    main()
