"""Kills ranks at 200 seeded random moments, starts again on another count of ranks, and compares with one process.

The job has `parallel.auto`. Some starts also pin a setting, since on a small machine the planner would choose few
layouts. Kills fall in start-up, in steps and in saves, on one rank or on all. Extra arguments are overrides.
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from kill_and_resume import LOSS_TOLERANCE, NORM_TOLERANCE, Job, largest_differences, newest_step

MODEL = "params_dtype=float32", "global_batch_size=8", "optim_cfg.lr=1e-3", "cpu_threads=1"
PINS = None, None, "pp=2", "tp=2", "cp=2", "zero=3"


def kill_at_a_random_moment(job: Job, rng: random.Random) -> tuple[str, str]:
    """Returns when the kill fell, and on whom."""
    if rng.random() < 0.8:
        job.wait_until(job.has_stepped)
        time.sleep(rng.uniform(0, 0.8))
        if rng.random() < 0.4:
            job.wait_until(job.is_saving)
            time.sleep(rng.uniform(0, 0.05))
    else:
        time.sleep(rng.uniform(0, 1.5))
    has_stepped, order = job.has_stepped(), rng.sample(range(len(job.ranks)), len(job.ranks))
    moment = "start-up" if not has_stepped else "a save" if job.is_saving() else "a step"
    # It is a launcher that ends the others if the ranks have not met yet, or if the one that died was idle.
    idle = re.search(r"ranks? (\d+)(?: is| to \d+ are) idle", job.log.read_text())
    is_missed = has_stepped and len(order) > 1 and not (idle and order[0] >= int(idle[1]))
    whom = "one rank" if is_missed and rng.random() < 0.5 else "all ranks"
    job.kill(order[:1] if whom == "one rank" else order)
    return moment, whom


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 200, "seed": 0, "most-ranks": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, overrides = parser.parse_known_args()
    rng, seen, ranks, overrides = random.Random(args.seed), Counter(), 0, [*MODEL, *overrides]
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        for kill in range(1, args.kills + 1):
            ranks = rng.choice([count for count in range(1, args.most_ranks + 1) if count != ranks])
            pins = [f"model_cfg.parallel.{pin}" for pin in [rng.choice(PINS)] if pin and ranks > 1]
            job = Job(killed, ranks, [*overrides, "model_cfg.parallel.auto=true", *pins])
            moment, whom = kill_at_a_random_moment(job, rng)
            seen.update([f"in {moment}", f"of {whom}"])
            print(f"kill {kill}: {whom} of {ranks}, in {moment}; newest checkpoint {newest_step(killed)}", flush=True)
        last_step = newest_step(killed) + 3
        overrides.append(f"trainer_cfg.exit_at_iter={last_step}")
        Job(killed, args.most_ranks, [*overrides, "model_cfg.parallel.auto=true"]).finish()
        Job(unbroken, 1, overrides).finish()
        loss, norm = largest_differences(killed, unbroken)
        starts = json.loads((killed / "starts.json").read_text())["starts"]
        print(f"{args.kills} kills: {', '.join(f'{count} {kind}' for kind, count in sorted(seen.items()))}")
        print(f"{last_step} steps under {len({start['layout'] for start in starts})} layouts")
        print(f"largest differences from one process: loss {loss:.1e}, gradient norm {norm:.1e}")
        if not (loss < LOSS_TOLERANCE and norm < NORM_TOLERANCE):
            raise SystemExit(f"FAILED: the tolerances are {LOSS_TOLERANCE} and {NORM_TOLERANCE}")


if __name__ == "__main__":
    main()
