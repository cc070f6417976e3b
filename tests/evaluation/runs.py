"""A text that tiny models learn in a few steps, and the `eval` command as a function."""

import contextlib
import io
import itertools
import json
from unittest import mock

import pytest

from megatron_pp import cli
from megatron_pp.distributed.process import current_place
from tests.helpers import run, tiny_experiment

ANIMALS = {"cat": "milk", "dog": "bones", "owl": "mice", "bee": "rosé"}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_text(path, documents=120):
    sentences = itertools.cycle(f"the {animal} likes {food}.\n" for animal, food in ANIMALS.items())
    return write_records(path, ({"text": "".join(itertools.islice(sentences, 1 + n % 3))} for n in range(documents)))


def train_on_text(folder, *overrides):
    """Returns the run's folder, and the lines of its metrics."""
    small = "model_cfg.num_layers=2", "model_cfg.vocab_size=None", "seq_len=48", "micro_batch_size=4", "lr=0.02"
    exp = tiny_experiment(write_text(folder / "text.jsonl"), folder / "run", *small, *overrides)
    return folder / "run", run(exp)


def evaluate(output, *arguments):
    """Returns what the command prints, on any rank. Nothing reaches the network."""
    loads_tasks = "--tasks" in arguments and current_place().rank == 0  # the others are spared a slow import
    offline = mock.patch("datasets.config.HF_HUB_OFFLINE", True) if loads_tasks else contextlib.nullcontext()
    with offline, contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["eval", *map(str, arguments), f"--output={output}"])
    return printed.getvalue()


def scores_of(folder, *arguments, ranks=None, world_size=1):
    output = folder / "scores.json"
    if world_size == 1:
        evaluate(output, *arguments)
    else:
        ranks.run(world_size, evaluate, output, *arguments)
    return json.loads(output.read_text())


def refusal(output, *arguments):
    """Returns what a rank prints as it ends on an error."""
    with contextlib.redirect_stderr(io.StringIO()) as printed, pytest.raises(SystemExit, match="1"):
        evaluate(output, *arguments)
    return "".join(printed.getvalue().partition("error: ")[1:])
