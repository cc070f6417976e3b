"""Runs `megatron-pp report`, which prints a run's starts, rollbacks and goodput."""

import argparse
import datetime

from megatron_pp.errors import ConfigError
from megatron_pp.storage.versioned_json import read_record
from megatron_pp.train.state.goodput import STARTS_FILE, goodput_of, read_starts
from megatron_pp.train.state.rollback_record import ROLLBACKS_FILE, Rollbacks
from megatron_pp.utils.text import counted


def run(args: argparse.Namespace) -> None:
    folder = args.run_dir.expanduser()
    if not (starts := read_starts(folder).starts):
        raise ConfigError(
            f"{folder} has no {STARTS_FILE}", advice="name the output_dir of a run that has begun to train"
        )
    for number, start in enumerate(starts, 1):
        began = datetime.datetime.fromtimestamp(start.began).strftime("%Y-%m-%d %H:%M:%S")
        steps = f"from step {start.stretches[0].after_step} to {start.stretches[-1].last_step}"
        unknown_ending = "still running, or killed" if start is starts[-1] else "killed"
        print(f"start {number}: {began}, for {_duration(start.last_seen - start.began)}, {steps}")
        print(f"  {counted(len(start.nodes), 'node')}, {start.layout}")
        print(f"  {start.ending or unknown_ending}")
    for rollback in read_record(folder / ROLLBACKS_FILE, Rollbacks).rollbacks:
        print(f"rollback: {rollback}")
    goodput = goodput_of(starts)
    print(f"jobs ran for {_duration(sum(goodput.seconds.values()))}: {goodput.shares()}")
    print(f"lost steps: {goodput.lost_steps:,}; between starts: {_duration(goodput.seconds_between_starts)}")


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
