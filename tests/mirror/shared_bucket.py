"""Drives two runs that share a bucket through a seeded sequence of jobs and mishaps, and checks them against a model.

Each job is the real trainer, in a forked process that is killed or meets store faults at random points. The model is
only a list of the checkpoints that have appeared in each place, from which it knows what must still be there. It reads
the files with no code of the product. Run `python -m tests.mirror.shared_bucket FIRST_SEED COUNT`.
"""

import collections
import contextlib
import copy
import functools
import itertools
import json
import logging
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from megatron_pp import Callback, DataConfig, DataPlugIn, DataSource, Loss, LossPlugIn, lm_trainer
from megatron_pp.checkpoint.remote.upload import MirroredCheckpoints
from megatron_pp.errors import MegatronPPError, StoreDownError
from megatron_pp.storage.store import Store
from tests.helpers import VOCAB, tiny_experiment
from tests.mirror.mirrors import is_complete, tensors_at
from tests.process_setup import set_up_process
from tests.s3_server import PROGRAM, S3Server

STEPS = 22
JOBS_OF_A_SEQUENCE = 6
NAMES = "run1", "run[1]"  # the second, taken as a glob, matches the first
BAD_STEPS = {"calm": [], "spike": [14, 15, 16], "rollback": [14, 15, 16], "divergence": list(range(14, STEPS + 1))}
KEEPS = 1, 1, 2, 3, None
MARK, USERS_FILE = VOCAB - 1, "notes.txt"
_CHANGES_TO_FILES = "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link"
_SECONDS_FOR_A_JOB = 300


@dataclass
class Marked(DataPlugIn, tag="test_marked"):
    bad_steps: list[int] = field(default_factory=list)

    def build(self, seq_len, seed, tokenizer):
        def sample(number):
            tokens = random.Random(number).choices(range(4), k=seq_len)
            return {"input_ids": [MARK, *tokens[1:]] if number + 1 in self.bad_steps else tokens}

        return DataSource(sample, vocab_size=VOCAB)


@dataclass
class HighWhenMarked(LossPlugIn, tag="test_high_when_marked"):
    def build(self, frozen_reference):
        return Loss(logprob_loss_fn=lambda logprobs, batch: 500 * (batch["input_ids"] == MARK).sum() - logprobs.sum())


class Plan(NamedTuple):
    """What one job is asked to do, and what befalls it."""

    stop_at: int = STEPS
    keep: int | None = 3
    keep_every: int | None = None
    interval: int = 2
    background: bool = False
    mirror_keeps_up: bool = True
    kill_after: int | None = None
    """The number of changes to files and requests to the store after which the job is killed."""
    failing_requests: frozenset[int] = frozenset()
    outage: range = range(0)
    """The requests that fail because the store is down."""


def random_plan(rng, step, keep):
    outage_from = rng.choice([0, rng.randrange(80)])
    return Plan(
        stop_at=min(STEPS, step + rng.randint(2, 14)),
        keep=keep,
        keep_every=rng.choice([None, None, 4, 5]),
        interval=rng.choice([1, 2, 3]),
        background=rng.random() < 0.3,
        mirror_keeps_up=rng.random() < 0.6,
        kill_after=rng.randrange(1, 400) if rng.random() < 0.5 else None,
        failing_requests=frozenset(rng.sample(range(150), rng.choice([0, 0, 3]))),
        outage=range(outage_from, outage_from + rng.choice([0, 0, 0, 0, 4, 10**6])),
    )


def experiment(name, scenario, folder, mirror, plan):
    exp = tiny_experiment("", folder)
    exp.model_cfg.num_layers, exp.model_cfg.hidden_size, exp.model_cfg.ffn_hidden_size = 1, 8, 8
    exp.model_cfg.num_attention_heads = exp.model_cfg.num_query_groups = 1
    exp.model_cfg.z_loss_coeff = 0.01 * NAMES.index(name)  # all that tells the two experiments apart
    exp.data_cfg = DataConfig(source=Marked(BAD_STEPS[scenario]), seq_len=8)
    cfg = exp.trainer_cfg
    cfg.train_iters, cfg.exit_at_iter, cfg.eval_interval = STEPS, plan.stop_at, 0
    cfg.global_batch_size = cfg.micro_batch_size = 1
    cfg.loss, cfg.rollback_on_spike, cfg.spike_steps = HighWhenMarked(), scenario == "rollback", 3
    saving = exp.checkpoint_cfg
    saving.keep, saving.keep_every, saving.interval = plan.keep, plan.keep_every, plan.interval
    saving.background, saving.mirror, saving.retry_minutes = plan.background, mirror, 0.002
    saving.mirror_wait_minutes = 0.003 if len(plan.outage) > 100 else 1
    return exp


class EventLog(Callback):
    """Writes down what a job does, in a way that outlives its kill."""

    def __init__(self, path, plan):
        self.descriptor, self.plan = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), plan
        self.arrived, self.saved = set(), None

    def note(self, *event):
        os.write(self.descriptor, json.dumps(event).encode() + b"\n")

    def on_start(self, run):
        self.note("start", run.step)

    def on_checkpoint(self, run, folder):
        self.saved = int(folder.name[5:])
        self.note("folder", self.saved, skips_bad_steps(folder))

    def on_step(self, run):
        self.note("step", run.step)
        deadline = time.monotonic() + 0.1
        while self.plan.mirror_keeps_up and self.saved not in {None, *self.arrived} and time.monotonic() < deadline:
            time.sleep(0.002)
        self.saved = None

    def on_rollback(self, run):
        self.note("rollback", run.step)
        self.arrived.clear()


def skips_bad_steps(folder):
    with contextlib.suppress(FileNotFoundError):
        return bool(json.loads((folder / "manifest.json").read_text())["extra"]["position"]["skipped_steps"])
    return False


def run_job(exp, plan, root, objects):
    """Runs in the forked process."""
    event_log, events, requests = EventLog(root / "events", plan), itertools.count(1), itertools.count()
    call, finish = Store._call, MirroredCheckpoints.finish

    def count_an_event():
        if next(events) == plan.kill_after:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_audit(event, arguments):
        if event in _CHANGES_TO_FILES or (event == "open" and str(arguments[1]).startswith(("w", "a"))):
            count_an_event()

    def faulty_call(store, name, request):
        number = next(requests)
        count_an_event()
        is_failing = number in plan.failing_requests
        if number in plan.outage or (is_failing and number % 2):
            raise StoreDownError(f"{store} is down")
        answer = call(store, name, request)
        if is_failing:
            raise StoreDownError(f"the reply of {store} was lost")
        return answer

    def noting_finish(remote, name):
        finish(remote, name)
        event_log.arrived.add(step := int(name[5:]))
        event_log.note("mirror", step, skips_bad_steps(objects / "checkpoints" / name))

    Store._call, MirroredCheckpoints.finish = faulty_call, noting_finish
    sys.addaudithook(on_audit)
    signal.alarm(_SECONDS_FOR_A_JOB)
    try:
        lm_trainer.train(exp, callbacks=[event_log])
        event_log.note("end", "ok")
    except MegatronPPError as error:
        event_log.note("end", f"{'transient' if error.is_transient else 'permanent'}: {error}")
    except BaseException:
        event_log.note("end", traceback.format_exc())


def in_a_fork(action):
    if (child := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL), "a job hung or crashed"


def steps_in(place, also_quarantined=False):
    names = r"step_(\d+)(\.abandoned.*)?" if also_quarantined else r"step_(\d+)"
    found = ((re.fullmatch(names, path.name), path) for path in place.glob("checkpoints/step_*"))
    return {
        int(match[1])
        for match, path in found
        if match and (is_complete(path) or (also_quarantined and is_withdrawn(path)))
    }


def is_withdrawn(folder):
    return is_complete(folder, "manifest.json.abandoned")


def contents(*places):
    return {path: path.read_bytes() for place in places for path in place.rglob("*") if path.is_file()}


@dataclass
class Promises:
    """What one place, a run's folder or its mirror, must still hold."""

    newest_healthy: int = -1
    kept_for_good: set[int] = field(default_factory=set)
    users_files: int = 0


class ModelledRun:
    def __init__(self, name, scenario, keep, root, bucket, url):
        self.name, self.scenario, self.keep, self.root = name, scenario, keep, root
        self.places = {"folder": root / "runs" / name, "mirror": bucket / name}
        self.url = f"{url}/{name}"
        self.promises = {place: Promises() for place in self.places}
        self.old_copy, self.furthest_step = None, 0

    def is_healthy(self, step, skips_bad_steps):
        """A step's weights are judged by the loss of the next."""
        return skips_bad_steps or not {step, step + 1} & set(BAD_STEPS[self.scenario])

    def step(self):
        return max(itertools.chain(*map(steps_in, self.places.values())), default=0)

    def job(self, plan, url=None):
        exp = experiment(self.name, self.scenario, self.places["folder"], url or self.url, plan)
        in_a_fork(functools.partial(run_job, exp, plan, self.root, self.places["mirror"]))
        return [json.loads(line) for line in (self.root / "events").read_text().splitlines()]

    def train(self, plan, counts):
        can_reach = ["folder"] if plan.outage or plan.failing_requests else self.places
        least_start = max(self.promises[place].newest_healthy for place in can_reach)
        ending, saved_now = "killed", set()
        for kind, value, *rest in self.job(plan):
            if kind == "start":
                assert value >= least_start, f"it went on from step {value}, though step {least_start} was there"
            elif kind == "step":
                self.furthest_step = max(self.furthest_step, value)
            elif kind == "end":
                ending = value
            elif kind == "rollback":
                counts["rollbacks"] += 1
            else:
                is_healthy = self.is_healthy(value, *rest)
                is_milestone = plan.keep_every and value % plan.keep_every == 0 and value > 0
                if kind == "folder" and (is_milestone or (plan.keep is None and is_healthy)):
                    saved_now.add(value)
                promises = self.promises[kind]
                if is_healthy:
                    promises.newest_healthy = max(promises.newest_healthy, value)
                if value in saved_now:
                    promises.kept_for_good.add(value)
        assert ending in ("ok", "killed") or ending.startswith("transient"), ending
        assert ending == "ok" or plan.kill_after or plan.outage or plan.failing_requests, ending
        if ending == "ok":
            assert max(steps_in(self.places["mirror"])) >= plan.stop_at, "status 0, and the mirror is behind"
        counts["jobs that were killed" if ending == "killed" else f"jobs that ended {ending.partition(':')[0]}"] += 1

    def check(self):
        for name, place in self.places.items():
            promises, bad = self.promises[name], BAD_STEPS[self.scenario]
            usable = steps_in(place)
            healthy = [
                step for step in usable if self.is_healthy(step, skips_bad_steps(place / f"checkpoints/step_{step}"))
            ]
            # The last bad batch leaves healthy weights, which the ordinary loss of the next step has shown.
            healthy += [step for step in usable if step in bad[-1:] and self.furthest_step > step]
            assert max(healthy, default=-1) >= promises.newest_healthy, f"the {name} has only {usable}; {bad} are bad"
            lost = promises.kept_for_good - steps_in(place, also_quarantined=True)
            assert not lost, f"the {name} has lost {lost}"
            found = [str(path.relative_to(place)) for path in place.rglob(USERS_FILE)]
            assert len(found) == promises.users_files, f"the {name} had {promises.users_files} user's files: {found}"

    def lose_the_folder(self):
        shutil.rmtree(self.places["folder"], ignore_errors=True)
        self.promises["folder"] = Promises()

    def copy_the_folder(self):
        if self.places["folder"].exists() and self.old_copy is None:
            path = shutil.copytree(self.places["folder"], self.root / f"old {self.name}")
            self.old_copy = path, copy.deepcopy(self.promises["folder"])

    def put_back_the_old_copy(self):
        if self.old_copy:
            self.lose_the_folder()
            (path, self.promises["folder"]), self.old_copy = self.old_copy, None
            path.rename(self.places["folder"])

    def leave_files(self, rng):
        name = rng.choice(list(self.places))
        for step in steps_in(self.places[name]):
            path = self.places[name] / f"checkpoints/step_{step}" / USERS_FILE
            self.promises[name].users_files += not path.exists()
            path.write_text("mine")

    def change_keep(self, rng):
        """Not every job does, since a lowered `keep` spares all earlier steps, and few would ever be deleted."""
        self.keep = rng.choice(KEEPS)


@functools.cache
def unbroken_tensors(name, scenario):
    with tempfile.TemporaryDirectory() as folder:
        exp = experiment(name, scenario, Path(folder, "run"), None, Plan())
        in_a_fork(functools.partial(run_job, exp, Plan(mirror_keeps_up=False), Path(folder), None))
        return tensors_at(Path(folder, "run"), STEPS)


def run_sequence(seed, root, bucket, url, counts):
    rng = random.Random(seed)
    scenario = rng.choice(list(BAD_STEPS))
    runs = [ModelledRun(name, scenario, rng.choice(KEEPS), root, bucket, url) for name in NAMES]
    busy = rng.choice(runs)
    for number in range(JOBS_OF_A_SEQUENCE + 1):
        is_last = number == JOBS_OF_A_SEQUENCE
        run = busy if is_last or rng.random() < 0.75 else rng.choice(runs)
        (other,) = (it for it in runs if it is not run)
        leave_files, change_keep = functools.partial(run.leave_files, rng), functools.partial(run.change_keep, rng)
        mishaps = run.lose_the_folder, run.copy_the_folder, run.put_back_the_old_copy, leave_files, change_keep
        for mishap in (it for it in mishaps if rng.random() < 0.25):
            mishap()
        others_files = contents(*other.places.values())
        plan = Plan(keep=run.keep, mirror_keeps_up=False) if is_last else random_plan(rng, run.step(), run.keep)
        try:
            if rng.random() < 0.1 and (other.places["mirror"] / "mirror.json").exists():
                *_, (_, ending) = run.job(Plan(), other.url)
                assert "is the mirror of another run" in ending, ending
                counts["refusals of the other's mirror"] += 1
            run.train(plan, counts)
            run.check()
            assert contents(*other.places.values()) == others_files, "it touched the other run's files"
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {scenario}, job {number} of {run.name}, {plan}: {error}") from error
    assert tensors_at(busy.places["mirror"], STEPS) == unbroken_tensors(busy.name, scenario), f"seed {seed}"


def main(first_seed, count):
    """Runs `count` sequences, and returns how often each kind of event came up in them.

    Every tenth sequence uses the S3 server, if there is one, and the others a folder.
    """
    set_up_process()
    logging.disable(logging.CRITICAL)
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        warm_up = experiment(NAMES[0], "calm", Path(folder, "warm_up"), f"{folder}/warm_up_mirror", Plan(stop_at=1))
        lm_trainer.train(warm_up)  # so that no fork imports anything
        if PROGRAM:
            import s3fs  # noqa: F401

            server = stack.enter_context(contextlib.closing(S3Server(Path(folder, "s3")))).start()
            stack.enter_context(mock.patch.dict(os.environ, server.environment))
        for seed in range(first_seed, first_seed + count):
            root = Path(folder, str(seed))
            root.mkdir()
            on_s3 = bool(PROGRAM) and seed % 10 == 0
            bucket = server.objects / str(seed) if on_s3 else root / "bucket"
            run_sequence(seed, root, bucket, server.url(seed) if on_s3 else f"file://{bucket}", counts)
            counts.update({"sequences": 1, "sequences on S3": on_s3})
            shutil.rmtree(root)
    return counts


if __name__ == "__main__":
    print(json.dumps(main(*map(int, sys.argv[1:]))))
