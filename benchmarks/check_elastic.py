"""Takes nodes away from jobs of three, on a private SLURM and under elastic torchrun, and lets them go on alone.

Each job must end on one process's curve. The `slurm_` cases need what check_slurm.py does. Arguments choose cases.
"""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from check_slurm import CHECKOUT, MEGATRON_PP, OUTAGE_SECONDS, Job, chosen_cases, require, scratch_with
from harness.private_slurm import Cluster, output_of, private_slurm, signal_all, wait_until
from kill_and_resume import LOSS_TOLERANCE, NORM_TOLERANCE, largest_differences

NODES, MOST_SECONDS = ("node1", "node2", "node3"), 120
UNBROKEN = Path("unbroken")
ON_THE_CPU = "--wrapper=env CUDA_VISIBLE_DEVICES="
RECIPE = '''
import json, os, time
from megatron_pp import *

def experiment():
    return Experiment(
        model_cfg=MegatronPPModelConfig(
            hidden_size=128, hidden_dropout=0.1, params_dtype="float32", parallel=ParallelConfig(auto=True)
        ),
        data_cfg=DataConfig(seq_len=128),
        trainer_cfg=TrainerConfig(train_iters=40, global_batch_size=16, eval_interval=20, eval_iters=1),
        checkpoint_cfg=CheckpointConfig(interval=0, interval_minutes=0.1),
    )

class Witness(Callback):
    """Records where and when it trains. It slows down, crashes or corrupts a weight when the check's files ask."""

    def on_start(self, run):
        self.node = os.environ.get("SLURMD_NODENAME", "alone")
        facts = dict(pid=os.getpid(), rank=run.rank, ranks=run.model.mesh.world_size)
        (run.output_dir / self.node).write_text(json.dumps(facts))
        if (run.output_dir / f"{self.node} flips").exists():
            weight = next(weight for _, weight in run.model.named_parameters() if weight.dim() == 2)
            self.flip = lambda: weight.detach().view(-1)[3].mul_(2**20)

    def on_step(self, run):
        if run.rank == 0:
            with (run.output_dir / "steps").open("a") as file:
                print(time.time(), run.step, run.model.mesh.world_size, file=file)
        if run.step > 5 and (run.output_dir / f"{self.node} crashes").exists():
            os.kill(os.getpid(), 9)
        if run.step > 5 and hasattr(self, "flip"):
            self.flip()
        if (run.output_dir / "slow").exists():
            time.sleep(2)

if __name__ == "__main__":
    lm_trainer.main(experiment(), callbacks=[Witness()])
'''


def steps_of(folder: Path) -> list[tuple[float, int, int]]:
    """Returns each step's end time, its number, and the number of ranks."""
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [(float(when), int(step), int(ranks)) for when, step, ranks in map(str.split, lines)]


def wait_for_step(folder: Path, ranks: int, after: float = 0, least: int = 1) -> float:
    """Returns the time from `after` to the first such step on so many ranks."""

    def times() -> list[float]:
        return [when for when, step, count in steps_of(folder) if when > after and step >= least and count == ranks]

    wait_until(times, f"a step on {ranks} ranks in {folder}", 420)
    return times()[0] - after


def outcome(folder: Path) -> str:
    loss, norm = largest_differences(folder, UNBROKEN)
    require(loss < LOSS_TOLERANCE and norm < NORM_TOLERANCE, f"the curve in {folder} differs by {loss} and {norm}")
    starts = json.loads((folder / "starts.json").read_text())["starts"]
    counts = ", ".join(str(len(start["nodes"])) for start in starts)
    return f"its starts had {counts} nodes, and its loss stayed within {loss:.0e} of one process's"


def submit(name: str, *options: str, nodes: str = "2:3") -> Job:
    return Job(name, *options, is_slow=True, submit=[*MEGATRON_PP, "slurm", f"--nodes={nodes}", "--submit"])


def slurm_lost_node(cluster: Cluster) -> str:
    """Kills a node at SLURM's default SlurmdTimeout, so the job must go on long before SLURM has noticed."""
    job = submit("lost")
    wait_for_step(job.folder, ranks=3, least=7)
    signal_all(cluster.processes_of("node3"), signal.SIGKILL)
    seconds = wait_for_step(job.folder, ranks=2, after=time.time())
    require(seconds < MOST_SECONDS, f"it took {seconds:.0f} s to train again")
    job.hurry()
    wait_until(lambda: job.fact("JobState") != "RUNNING", "the end of the job")
    require(job.fact("ExitCode") == "0:0" and job.fact("Restarts") == "0", "it failed, or was requeued")
    cluster.boot("node3")
    job.finish()
    return f"trained again {seconds:.0f} s after node3 was killed for good; {outcome(job.folder)}"


def slurm_lost_script(cluster: Cluster) -> str:
    """The batch script dies with the job's first node. SLURM requeues the job once it has noticed."""
    with cluster.with_setting(timeout := "SlurmdTimeout=30"):
        job = submit("lost script")
        wait_for_step(job.folder, ranks=3, least=7)
        signal_all(cluster.processes_of(node := job.fact("BatchHost")), signal.SIGKILL)
        seconds = wait_for_step(job.folder, ranks=2, after=time.time())
        job.finish()
    cluster.boot(node)
    return f"trained again {seconds:.0f} s after {node} was killed for good, at {timeout}; {outcome(job.folder)}"


def slurm_silent_node(cluster: Cluster) -> str:
    """Freezes a node. As after a power cut, its connections are neither answered nor closed."""
    job = submit("silent")
    wait_for_step(job.folder, ranks=3, least=7)
    # Not rank 0's, as this machine's kernel would keep its lock on the run's folder, which a power cut does not.
    node = next(node for node in NODES[1:] if job.worker(node)["rank"])
    signal_all(frozen := cluster.processes_of(node), signal.SIGSTOP)
    froze = time.time()
    try:
        seconds = wait_for_step(job.folder, ranks=2, after=froze)
    finally:
        signal_all(frozen, signal.SIGKILL)
    job.hurry()
    cluster.boot(node)
    job.finish()
    restart = time.mktime(time.strptime(re.findall(r"^(.*) starting on", job.log(), re.M)[1], "%Y-%m-%d %H:%M:%S"))
    times = f"restarted {restart - froze:.0f} s and trained again {seconds:.0f} s after {node} froze"
    require(seconds < MOST_SECONDS, f"it was too slow: it {times}")
    return f"{times}; {outcome(job.folder)}"


def slurm_absent_controller(cluster: Cluster) -> str:
    """No node can be probed while the controller is frozen, which must not count against any."""
    job = submit("absent controller")
    wait_for_step(job.folder, ranks=3, least=3)
    with cluster.without_controller("frozen"):
        os.kill(job.worker("node2")["pid"], signal.SIGKILL)
        time.sleep(2 * OUTAGE_SECONDS)
    wait_for_step(job.folder, ranks=3, after=time.time())
    job.finish()
    require("left out" not in job.log() and job.fact("Restarts") == "0", "it lost a node, or was requeued")
    return f"a rank died while the controller was frozen for {2 * OUTAGE_SECONDS} s; {outcome(job.folder)}"


def slurm_with_gpus(_: Cluster) -> str:
    """The GPUs are only SLURM's entries, so the ranks are told to take the CPU."""
    job = submit("with GPUs", "--gpus-per-node=2", "--nproc-per-node=1", "--cpus-per-node=1", ON_THE_CPU)
    wait_for_step(job.folder, ranks=3)
    require("sentry" in output_of("squeue", "--steps", "-h", "-o", "%j"), "no sentry runs")
    script = output_of("scontrol", "write", "batch_script", job.id, "-")
    require("#SBATCH --mem=0" in script, "it did not ask for all the memory of the nodes that it fills")
    job.finish()
    return f"it found all nodes on {output_of('sinfo', '--version')}; {outcome(job.folder)}"


def slurm_growing(_: Cluster) -> str:
    output_of("scontrol", "update", "NodeName=node3", "State=DRAIN", "Reason=check")
    job = submit("growing")
    wait_for_step(job.folder, ranks=2, least=3)
    output_of("scontrol", "update", "NodeName=node3", "State=RESUME")
    output_of("scancel", "--batch", "--signal=USR1", job.id)
    wait_for_step(job.folder, ranks=3)
    job.finish()
    return f"it took in node3 at a requeue; {outcome(job.folder)}"


def slurm_crashing_node(_: Cluster) -> str:
    job = submit("crashing")
    (job.folder / "node2 crashes").touch()
    job.wait_for("node2 has failed 2 times, and stays out")
    wait_for_step(job.folder, ranks=2, least=7)
    output_of("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for("saved; requeueing")
    job.finish()
    require(job.fact("ExcNodeList") == "node2" and job.fact("Restarts") == "1", "SLURM was not told to keep it out")
    return f"node2 was left out after two crashes, and after a requeue; {outcome(job.folder)}"


def slurm_too_few_nodes(_: Cluster) -> str:
    """The job has two of the three nodes, and needs two. SLURM gives it the third."""
    job = submit("too few", "--sbatch=--nodes=2")
    (job.folder / "node2 crashes").touch()
    job.hurry()
    job.finish()
    require(job.fact("NodeList") == "node[1,3]", f"it ended on {job.fact('NodeList')}")
    return f"it was requeued, and got node3 for node2; {outcome(job.folder)}"


def slurm_faulty_gpu(_: Cluster) -> str:
    job = submit("faulty GPU", "trainer_cfg.replay_interval=5", "model_cfg.parallel.pp=1", "model_cfg.parallel.tp=1")
    (job.folder / "node3 flips").touch()
    job.hurry()
    job.finish()
    require("node3 computes wrongly, and stays out" in job.log(), "it was not left out")
    return f"node3 was named and left out; {outcome(job.folder)}"


class Torchruns:
    """One scripts/torchrun.sh for each node. Their rendezvous is a process of its own, so any node may be lost."""

    def __init__(self, name: str, closing: contextlib.ExitStack, *overrides: str) -> None:
        self.folder, self._closing, self._overrides = Path(name).absolute(), closing, overrides
        self.folder.mkdir()
        (self.folder / "slow").touch()
        command = sys.executable, "-m", "megatron_pp.launch.rendezvous_server", "127.0.0.1"
        server = closing.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        closing.callback(server.kill)
        self._endpoint = server.stdout.readline().strip()
        self.agents = {}
        for node in NODES:
            self.start(node)

    def start(self, node: str) -> None:
        variables = {"NNODES": "2:3", "NPROC_PER_NODE": "1", "RDZV_ENDPOINT": self._endpoint, "SLURMD_NODENAME": node}
        command = [CHECKOUT / "scripts/torchrun.sh", "my recipe.py", f"trainer_cfg.output_dir={self.folder}"]
        with Path(f"{self.folder}.{node}.log").open("a") as log:
            environment = os.environ | variables | {"RDZV_CONF": "is_host=false"}
            self.agents[node] = psutil.Popen([*command, *self._overrides], env=environment, stdout=log, stderr=log)
        self._closing.callback(lambda agent=self.agents[node]: signal_all(family_of(agent), signal.SIGKILL))

    def node_of_rank(self, rank: int) -> str:
        return next(node for node in NODES if json.loads((self.folder / node).read_text())["rank"] == rank)

    def finish(self, *lost: str) -> None:
        (self.folder / "slow").unlink(missing_ok=True)
        for node in self.agents.keys() - set(lost):
            require(self.agents[node].wait(420) == 0, f"the torchrun of {node} failed")


def family_of(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def torchrun_lost_node(closing: contextlib.ExitStack) -> str:
    job = Torchruns("lost", closing)
    wait_for_step(job.folder, ranks=3, least=7)
    signal_all(family_of(job.agents[lost := job.node_of_rank(0)]), signal.SIGKILL)
    seconds = wait_for_step(job.folder, ranks=2, after=time.time())
    require(seconds < MOST_SECONDS, f"it took {seconds:.0f} s to train again")
    job.finish(lost)
    return f"trained again {seconds:.0f} s after rank 0's node was killed for good; {outcome(job.folder)}"


def torchrun_leaving_and_joining(closing: contextlib.ExitStack) -> str:
    job = Torchruns("leaving", closing)
    wait_for_step(job.folder, ranks=3, least=3)
    job.agents[node := job.node_of_rank(1)].terminate()
    seconds = wait_for_step(job.folder, ranks=2, after=time.time())
    job.start(node)
    wait_for_step(job.folder, ranks=3, after=time.time())
    job.finish()
    numbers = [step for _, step, _ in steps_of(job.folder)]
    require(len(numbers) == len(set(numbers)), "steps were lost")
    return f"trained again {seconds:.0f} s after one got SIGTERM, grew again, and lost no step; {outcome(job.folder)}"


def torchrun_faulty_gpu(closing: contextlib.ExitStack) -> str:
    pins = "model_cfg.parallel.pp=1", "model_cfg.parallel.tp=1"
    job = Torchruns("faulty GPU", closing, "trainer_cfg.replay_interval=5", *pins)
    (job.folder / "node3 flips").touch()
    job.finish("node3")
    require(job.agents["node3"].poll() is not None, "the torchrun of node3 is still there")
    return f"node3 left by itself; {outcome(job.folder)}"


CASES = slurm_lost_node, slurm_lost_script, slurm_silent_node, slurm_growing, slurm_crashing_node
CASES += slurm_too_few_nodes, slurm_faulty_gpu, slurm_absent_controller, slurm_with_gpus
CASES += torchrun_lost_node, torchrun_leaving_and_joining, torchrun_faulty_gpu


def main() -> None:
    cases = chosen_cases(CASES, __doc__)
    with scratch_with(RECIPE) as scratch, contextlib.ExitStack() as daemons:
        alone = "model_cfg.parallel.auto=false", "model_cfg.compile=None", f"trainer_cfg.output_dir={UNBROKEN}"
        subprocess.run([sys.executable, "my recipe.py", *alone], check=True, stdout=subprocess.DEVNULL)
        cluster = functools.cache(lambda: daemons.enter_context(private_slurm(scratch / "cluster", NODES)))
        for case in cases:
            with given(case, cluster) as argument:
                print(f"{case.__name__}: {case(argument)}", flush=True)


@contextlib.contextmanager
def given(case: Callable, cluster: Callable[[], Cluster]) -> Iterator[Cluster | contextlib.ExitStack]:
    if case.__name__.startswith("slurm_"):
        cluster().wait_for_idle_nodes()
        yield cluster()
    else:
        with contextlib.ExitStack() as closing:
            yield closing


if __name__ == "__main__":
    main()
