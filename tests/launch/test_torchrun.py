"""Jobs under torchrun that get signals, lose ranks and restart."""

import re
import signal
import time

from megatron_pp.config.overrides.apply import apply_overrides
from tests.helpers import PP2, curve, read_metrics, run
from tests.jobs import ENDLESS, Torchrun, quick_experiment, saved_steps


def test_two_jobs_on_one_node_do_not_clash_and_a_warning_ends_each_in_a_checkpoint(tmp_path, dataset, ranks):
    first, second = (quick_experiment(dataset, tmp_path / name, PP2, *ENDLESS) for name in ("term", "usr1"))
    with Torchrun(first) as terminated, Torchrun(second) as warned:
        terminated.wait_for("step 2/")
        warned.wait_for("step 2/")
        terminated.process.send_signal(signal.SIGTERM)
        warned.process.send_signal(signal.SIGUSR1)
        logs = terminated.finish(), warned.finish()
    assert warned.process.returncode == -signal.SIGUSR1  # so its workers saved without it
    for exp, log, reason in zip((first, second), logs, ("got SIGTERM", "torchrun is gone"), strict=True):
        (step,) = saved_steps(exp.trainer_cfg.output_dir)
        assert f"stopping after step {step}: {reason}" in log and "error" not in log.replace("errors/", "")
        assert read_metrics(exp.trainer_cfg.output_dir)[-1]["step"] == step
    further = f"trainer_cfg.exit_at_iter={step + 2}"
    unbroken = quick_experiment(dataset, tmp_path / "unbroken", PP2, *ENDLESS, further)
    assert curve(run(apply_overrides(second, [further]), ranks, 2)) == curve(run(unbroken, ranks, 2))


def test_a_dead_rank_and_then_a_frozen_one_are_named_and_restarts_are_bounded(tmp_path, dataset):
    timing = "trainer_cfg.heartbeat_timeout=5", "checkpoint_cfg.interval=2", "checkpoint_cfg.background=false"
    exp = quick_experiment(dataset, tmp_path / "run", PP2, *ENDLESS, *timing)
    with Torchrun(exp, "--max-restarts=1") as job:
        job.wait_for("step 3/")
        killed = job.workers[0]
        killed.kill()
        job.wait_for("resuming from")
        steps = job.log.read_text().count("\nstep ")
        job.wait_for("\nstep ", steps + 2)
        frozen = job.workers[1]
        frozen.suspend()
        since = time.monotonic()
        log = job.finish()
    assert time.monotonic() - since < 30  # which is how long torchrun alone would wait for the frozen one
    assert job.process.returncode != 0 and log.count("resuming from") == 1
    stack = r" was last seen at:\n  File .*, line \d+, in "
    assert re.search(rf"error: rank 0 \(process {killed.pid} on \S+\) died during .*\nRank 0{stack}", log)
    assert re.search(rf"error: rank 1 \(process {frozen.pid} on \S+\) stopped answering .*=5\)\nRank 1{stack}", log)
