"""Starts a private two-node SLURM on loopback, puts two-stage jobs through their faults, and stops it again.

It needs root and Debian's slurmctld, slurmd, slurm-client and munge. Arguments choose cases. `setup_lines` also needs
Debian's environment-modules, and `apptainer` and `container_step` need Apptainer on the PATH.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.private_slurm import Cluster, output_of, private_slurm, wait_until
from kill_and_resume import curve, newest_step

STEPS, NODES = 32, ("node1", "node2")
OUTAGE_SECONDS = 30
AWKWARD = 'it\'s "a" $HOME $$ ${local_rank} `id` 100%j'
PYTHON, CHECKOUT = Path(sys.executable), Path(__file__).absolute().parent.parent
MEGATRON_PP = sys.executable, "-m", "megatron_pp"
RECIPE = f'''
import json, os, sys, time
from megatron_pp import *

def experiment():
    return Experiment(
        model_cfg=MegatronPPModelConfig(
            hidden_size=64, hidden_dropout=0.1, compile=None, parallel=ParallelConfig(pp=2)
        ),
        data_cfg=DataConfig(seq_len=32),
        trainer_cfg=TrainerConfig(train_iters={STEPS}, global_batch_size=4, eval_interval=10, eval_iters=1),
        checkpoint_cfg=CheckpointConfig(interval=4),
    )

class Witness(Callback):
    """Records where it runs, and slows down for as long as the check asks."""

    def on_start(self, run):
        facts = dict(pid=os.getpid(), arguments=sys.argv[1:], rank=run.rank)
        facts |= dict(environment=dict(os.environ), python=sys.executable, in_image=os.path.exists("/IMAGE"))
        (run.output_dir / os.environ["SLURMD_NODENAME"]).write_text(json.dumps(facts))

    def on_step(self, run):
        if run.step > 5 and (run.output_dir / "slow").exists():
            time.sleep(4)
        while run.step > 5 and (run.output_dir / "stuck").exists():
            time.sleep(1)

if __name__ == "__main__":
    lm_trainer.main(experiment(), callbacks=[Witness()])
'''
SLOW_STORE = """
import os, time
import fsspec
from fsspec.implementations.local import LocalFileSystem

class SlowStore(LocalFileSystem):
    protocol = "slow"

    def __init__(self, **options):
        super().__init__(**options | {"auto_mkdir": True})

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("slow://").rstrip("/")

    def hold(self):
        while os.path.exists("hold uploads"):
            open("an upload is held", "w").close()
            time.sleep(0.5)

    def put_file(self, *arguments, **options):
        self.hold()
        return super().put_file(*arguments, **options)

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self.hold()
        return super()._open(path, mode, **options)

fsspec.register_implementation("slow", SlowStore, clobber=True)
"""
PYXIS_STAND_IN = """#!/bin/bash
options=()
for (( ; ; )); do
    case $1 in
    --container-image=*) image=${{1#*=}} ;;
    --container-mounts=*) mounts=${{1#*=}} ;;
    --container-workdir=*) workdir=${{1#*=}} ;;
    -*) options+=("$1") ;;
    *) exec {srun} "${{options[@]}}" apptainer exec --bind="$mounts" --pwd="$workdir" "$image" "$@" ;;
    esac
    shift
done
"""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


class Job:
    def __init__(
        self, name: str, *options: str, is_slow: bool = False, submit: list[str] | None = None, parent: Path = Path()
    ) -> None:
        self.folder = (parent / f"{name} {AWKWARD}").absolute()
        self.folder.mkdir()
        if is_slow:
            (self.folder / "slow").touch()
        self.override = f"trainer_cfg.output_dir={self.folder}"
        submit = submit or [*MEGATRON_PP, "slurm", "--nodes=2", "--submit"]
        answer = subprocess.run([*submit, "my recipe.py", *options, self.override], stdout=subprocess.PIPE, check=True)
        self.id = answer.stdout.decode().split()[-1]

    def fact(self, name: str) -> str:
        return re.findall(rf"\b{name}=(\S+)", output_of("scontrol", "show", "job", self.id))[0]

    def log(self) -> str:
        files = [*Path().glob(f"slurm-{self.id}.out"), *sorted(Path("slurm-logs", self.id).glob("*.log"))]
        return "".join(file.read_text() for file in files)

    def worker(self, node: str) -> dict:
        return json.loads((self.folder / node).read_text())

    def has_ended(self) -> bool:
        return self.fact("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def wait_for(self, text: str) -> None:
        wait_until(lambda: text in self.log() or self.has_ended(), f"{text!r} from job {self.id}")
        require(text in self.log(), f"job {self.id} ended without {text!r}")

    def hurry(self) -> None:
        (self.folder / "slow").unlink(missing_ok=True)

    def finish(self, state: str = "COMPLETED") -> None:
        self.hurry()
        wait_until(self.has_ended, f"the end of job {self.id}")
        require(self.fact("JobState") == state, f"job {self.id} is {self.fact('JobState')}, not {state}")

    def finish_like(self, unbroken: "Job", requeues: int = 0) -> None:
        self.finish()
        require(int(self.fact("Restarts")) == requeues, f"job {self.id} was requeued {self.fact('Restarts')} times")
        require(curve(self.folder) == curve(unbroken.folder), f"the curve of job {self.id} differs")

    def stopped_at(self) -> int:
        return int(re.findall(r"stopping after step (\d+)", self.log())[0])


def train_unbroken() -> Job:
    job = Job("unbroken")
    job.finish()
    losses = [line[1] for line in curve(job.folder)]
    require(len(losses) == STEPS and losses[-1] < losses[0] - 0.3, "it did not learn")
    require({job.worker(node)["rank"] for node in ("node1", "node2")} == {0, 1}, "the nodes do not have a rank each")
    require(job.worker("node2")["arguments"] == [job.override], "the override was changed on its way")
    require(sorted(path.name for path in Path("slurm-logs", job.id).iterdir()) == ["node1.log", "node2.log"], "logs")
    print(f"unbroken: loss {losses[0]:.2f} to {losses[-1]:.2f} on two nodes, with quotes and $ in its paths")
    return job


def time_limit(unbroken: Job, _: Cluster) -> str:
    job = Job("time limit", "--time=3", "--warn-seconds=100", is_slow=True)
    job.wait_for("saved; requeueing")
    job.finish_like(unbroken, requeues=1)
    require(f"after step {job.stopped_at()}\n" in job.log(), "it resumed from another step")
    return f"warned by SLURM, saved step {job.stopped_at()}, requeued, and ended on the unbroken curve"


def absent_controller(unbroken: Job, cluster: Cluster) -> str:
    """Stops the controller when the ranks must restart, and freezes it when the job must requeue."""
    job = Job("absent controller", is_slow=True)
    job.wait_for("step 7/")
    with cluster.without_controller("stopped"):
        os.kill(job.worker("node2")["pid"], signal.SIGKILL)
        wait_until(lambda: "squeue failed" in job.log(), "a failed squeue")
        time.sleep(OUTAGE_SECONDS)
    job.wait_for("step 8/")
    with cluster.without_controller("frozen"):
        Path("slurm-logs", job.id, "stop").touch()
        wait_until(lambda: job.log().count("squeue failed") > 1, "another failed squeue")
        time.sleep(OUTAGE_SECONDS)
    job.wait_for("saved; requeueing")
    job.finish_like(unbroken, requeues=1)
    return f"restarted and requeued past two outages of over {OUTAGE_SECONDS} s, and ended on the unbroken curve"


def late_cancel(*_: object) -> str:
    """The job is cancelled after its script has found it running, and before the controller gets the requeue."""
    Path("late").mkdir()
    Path("late/scontrol").write_text(f'#!/bin/bash\nscancel "$SLURM_JOB_ID"\nexec {shutil.which("scontrol")} "$@"\n')
    Path("late/scontrol").chmod(0o755)
    job = Job("cancelled late", '--setup=PATH="$PWD/late:$PATH"', "trainer_cfg.exit_after_minutes=0.001")
    job.finish("CANCELLED")
    time.sleep(5)
    require("saved; requeueing" in job.log() and job.fact("Restarts") == "0", "it did not try, or came back")
    return "a scancel in the moment before the requeue held"


def overrun(unbroken: Job, _: Cluster) -> str:
    job = Job("overrun", "--time=1", "--warn-seconds=5")
    (job.folder / "stuck").touch()
    wait_until(lambda: job.fact("Restarts") == "1" or job.fact("JobState") == "TIMEOUT", "the time limit")
    (job.folder / "stuck").unlink()
    output_of("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")
    job.finish_like(unbroken, requeues=1)
    require("the time limit came before the ranks had ended" in job.log(), "it was requeued for another reason")
    return "a step outlasted the time limit; the job requeued, and ended on the unbroken curve"


def slow_upload(unbroken: Job, _: Cluster) -> str:
    """The mirror is a folder behind a driver that does not finish a write while a certain file exists."""
    Path("slow_store.py").write_text(SLOW_STORE)
    mirror, hold = Path("mirror").absolute(), Path("hold uploads")
    mirror.mkdir()
    job = Job("slow upload", "--plugins=slow_store.py", f"checkpoint_cfg.mirror=slow://{mirror}", is_slow=True)
    job.wait_for("step 5/")
    hold.touch()
    wait_until(Path("an upload is held").exists, "an upload")
    output_of("scancel", "--batch", "--signal=USR1", job.id)
    began = time.monotonic()
    job.wait_for("saved; requeueing")
    seconds = time.monotonic() - began
    hold.unlink()
    job.finish_like(unbroken, requeues=1)
    require(seconds < 60, f"the requeue came {seconds:.0f} s after the warning")
    require(list(mirror.rglob(f"step_{STEPS}/manifest.json")), "the mirror lacks the last checkpoint")
    return f"requeued {seconds:.0f} s after a warning during an upload; the next job completed the mirror and the curve"


def killed_worker(unbroken: Job, _: Cluster) -> str:
    job = Job("killed", is_slow=True)
    job.wait_for("step 7/")
    worker, began = job.worker("node2"), time.monotonic()
    os.kill(worker["pid"], signal.SIGKILL)
    job.hurry()
    job.wait_for("resuming from")
    seconds = time.monotonic() - began
    job.finish_like(unbroken)
    require(f"error: rank {worker['rank']} (process {worker['pid']} on node2) died" in job.log(), "it was not named")
    require(seconds < 60, f"the restart took {seconds:.0f} s")
    return f"named, resumed {seconds:.0f} s after the kill, and ended on the unbroken curve"


def frozen_worker(*_: object) -> str:
    job = Job("frozen", "--max-restarts=0", "trainer_cfg.heartbeat_timeout=10", is_slow=True)
    job.wait_for("step 7/")
    began = time.monotonic()
    os.kill(job.worker("node1")["pid"], signal.SIGSTOP)
    job.finish("FAILED")
    seconds = time.monotonic() - began
    require("on node1) stopped answering" in job.log() and "restart" not in job.log(), "not named, or restarted")
    require(seconds < 60, f"the end took {seconds:.0f} s")
    return f"named, and with no restarts allowed the job failed {seconds:.0f} s after SIGSTOP"


def two_jobs(unbroken: Job, _: Cluster) -> str:
    ready_script = ["sbatch", "--nodes=2", str(CHECKOUT / "scripts" / "train.sbatch")]
    jobs = [Job("first", is_slow=True), Job("second", is_slow=True, submit=ready_script)]
    for job in jobs:
        job.wait_for("step 6/")
    require(all(job.fact("JobState") == "RUNNING" for job in jobs), "they did not run at once")
    for job in jobs:
        job.hurry()
    for job in jobs:
        job.finish_like(unbroken)
    return "one from `megatron-pp slurm` and one from train.sbatch shared both nodes, and ended on the unbroken curve"


def plain_srun(unbroken: Job, _: Cluster) -> str:
    Path("plain.sbatch").write_text(f'#!/bin/bash\nsrun {sys.executable} "$@"\n')
    job = Job("plain", is_slow=True, submit=["sbatch", "--nodes=2", "--requeue", "--open-mode=append", "plain.sbatch"])
    job.wait_for("step 7/")
    output_of("scancel", "--signal=USR1", job.id)
    job.wait_for("requeueing job")
    job.finish_like(unbroken, requeues=1)
    return f"on SIGUSR1 it saved step {job.stopped_at()}, requeued itself, and ended on the unbroken curve"


def cancelled(*_: object, name: str = "cancelled", options: Sequence[str] = ()) -> str:
    job = Job(name, *options, is_slow=True)
    job.wait_for("step 6/")
    output_of("scancel", job.id)
    wait_until(job.has_ended, "the cancelled job")
    time.sleep(5)
    require((job.fact("JobState"), job.fact("Restarts")) == ("CANCELLED", "0"), "it came back")
    require(newest_step(job.folder) == job.stopped_at() > 4, "it did not save")
    return f"saved step {job.stopped_at()} and stayed cancelled"


def bad_input(*_: object) -> str:
    job = Job("bad input", "data_cfg.paths=[absent]")
    job.finish("FAILED")
    text = Path(f"slurm-{job.id}.out").read_text()
    require("absent does not exist" in text and "restart" not in text, "not reported, or restarted")
    return "failed once, with the message in the batch log"


def setup_lines(unbroken: Job, _: Cluster) -> str:
    modules = Path("/etc/profile.d/modules.sh")
    require(modules.exists(), "this case needs `apt-get install environment-modules`")
    Path("../modulefiles").mkdir()  # `module` would expand the $ in the working directory
    Path("../modulefiles/site").write_text(f"#%Module\nsetenv FROM_MODULE yes\nprepend-path PATH {PYTHON.parent}\n")
    Path("env.sh").write_text(f"set -u\nsource {modules}\nif true; then\n  module use ../modulefiles\nfi\n")
    options = "--setup-file=env.sh", "--setup=export PATH=/usr/bin:/bin", f"--python={PYTHON.name}"
    passed_on = "--srun=--job-name=ranks", "--sbatch=--comment=campaign", "--wrapper=env WRAPPED=yes"
    job = Job("set up", *options, "--setup=module load site", *passed_on, is_slow=True)
    job.wait_for("step 6/")
    require("ranks" in output_of("squeue", "--steps", "-h", "-o", "%j"), "srun did not get its option")
    require(job.fact("Comment") == "campaign", "sbatch did not get its option")
    job.finish_like(unbroken)
    for worker in map(job.worker, NODES):
        require({"FROM_MODULE", "WRAPPED"} <= worker["environment"].keys(), "a rank missed the module or the wrapper")
        require(worker["python"] == str(PYTHON), "a rank has another Python than the module's")
    failing = Job("failing set-up", *options, "--setup=module load absent")
    failing.finish("FAILED")
    require("submit again: module load absent" in failing.log() and "starting" not in failing.log(), "not reported")
    return (
        "a module gave both nodes their Python and a variable; srun, sbatch and a wrapper got theirs; a bad line failed"
    )


def apptainer_image() -> tuple[Path, list[Path]]:
    """Returns an image with no programs, and the folders of this machine that give it bash and our Python."""
    require(shutil.which("apptainer"), "this case needs Apptainer, such as conda-forge's, on the PATH")
    os.environ["APPTAINER_NO_PRIVS"] = "1"  # run as root, it would otherwise ask for every capability
    os.environ["APPTAINER_NO_MOUNT"] = "tmp,home,cwd"  # so that only the job's own mounts show it its folders
    image = Path(tempfile.mkdtemp(dir=Path.cwd().parent))
    for folder in ("usr", "etc", "proc", "sys", "dev", "tmp"):
        (image / folder).mkdir()
    for link in ("bin", "lib", "lib64"):
        (image / link).symlink_to(f"usr/{link}")
    (image / "IMAGE").touch()
    os.environ["APPTAINER_WRITABLE_TMPFS"] = "1"
    return image, [Path("/usr"), Path("/etc"), Path(sys.base_prefix), Path(sys.prefix), CHECKOUT]


def requeue_in_a_container(job: Job, unbroken: Job) -> int:
    job.wait_for("step 7/")
    require(all(job.worker(node)["in_image"] for node in NODES), "a rank is outside the image")
    output_of("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for("saved; requeueing")
    job.finish_like(unbroken, requeues=1)
    return job.stopped_at()


def apptainer(unbroken: Job, _: Cluster) -> str:
    image, folders = apptainer_image()
    options = f"--container={image}", *(f"--mount={folder}:{folder}:ro" for folder in folders)
    outside = Path.cwd().parent  # of the working directory, so the job must mount it
    job = Job("apptainer", *options, f"--python={PYTHON}", is_slow=True, parent=outside)
    step = requeue_in_a_container(job, unbroken)
    lacking = Job("no python", *options, "--python=absent")
    lacking.finish("FAILED")
    require("cannot start megatron_pp with absent" in lacking.log(), "a missing Python was not reported")
    return f"ran in {output_of('apptainer', '--version')}, saved step {step}, requeued, and ended on the unbroken curve"


def container_step(unbroken: Job, _: Cluster) -> str:
    """pyxis is not packaged, so a stand-in for srun takes its three options and enters the image with Apptainer."""
    image, folders = apptainer_image()
    Path("stand-in").mkdir()
    Path("stand-in/srun").write_text(PYXIS_STAND_IN.format(srun=shutil.which("srun")))
    Path("stand-in/srun").chmod(0o755)
    options = f"--container={image}", "--container-runtime=pyxis", *(f"--mount={folder}" for folder in folders)
    options += f"--python={PYTHON}", '--setup=PATH="$PWD/stand-in:$PATH"'
    step = requeue_in_a_container(Job("step", *options, is_slow=True), unbroken)
    cancelled(name="cancelled step", options=options)
    return f"it saved step {step} and requeued; on scancel it saved too"


CASES = time_limit, killed_worker, frozen_worker, two_jobs, plain_srun, cancelled, bad_input
CASES += absent_controller, late_cancel, overrun, slow_upload
CASES += setup_lines, apptainer, container_step


def chosen_cases(cases: Sequence[Callable], description: str) -> list[Callable]:
    by_name = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(by_name)} (default: all)")
    chosen = parser.parse_args().cases or list(by_name)
    if unknown := set(chosen) - set(by_name):
        parser.error(f"there is no case {unknown.pop()}")
    return [by_name[name] for name in chosen]


@contextlib.contextmanager
def scratch_with(recipe: str) -> Iterator[Path]:
    """Yields a temporary folder. The working directory is one inside it, with the recipe."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what was started is stopped then too
    scratch = Path(tempfile.mkdtemp(prefix="slurm-"))
    print(f"working in {scratch}, which stays if a case fails", flush=True)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["OMP_NUM_THREADS"] = "1"  # the nodes share this machine's cores
    (scratch / "it's $jobs").mkdir()
    os.chdir(scratch / "it's $jobs")
    Path("my recipe.py").write_text(recipe)
    yield scratch
    shutil.rmtree(scratch)


def main() -> None:
    cases = chosen_cases(CASES, __doc__)
    with scratch_with(RECIPE) as scratch, private_slurm(scratch / "cluster", NODES) as cluster:
        print(output_of("sinfo", "--version"))
        unbroken = train_unbroken()
        for case in cases:
            print(f"{case.__name__}: {case(unbroken, cluster)}", flush=True)


if __name__ == "__main__":
    main()
