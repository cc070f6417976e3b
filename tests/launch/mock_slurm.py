"""Runs a job's script against small programs that answer as SLURM's commands do, on the nodes n1 to n3."""

import contextlib
import functools
import io
import subprocess
from typing import NamedTuple

from megatron_pp import cli

# An event can call these too. `fail_next NAME COUNT` makes the next calls of a command meet a busy controller.
_SHARED = """
leave() { touch "$MEGATRON_PP_JOB_DIR/$1"; }
crash() { echo "srun: error: $1: task 0: Killed" >&2; exit 1; }
warn() { kill -"${1:-USR1}" "$(<script-id)"; until [[ -e $MEGATRON_PP_JOB_DIR/stop ]]; do sleep; done; }
end_job() { echo COMPLETING >state; echo "$1" >reason; }
fail_next() { seq "$2" >"failures.$1"; }
may_fail() {
    [[ -s failures.$1 ]] || return 0
    sed -i 1d "failures.$1"
    echo "${2:-slurm_load_jobs error}: Socket timed out on send/recv operation" >&2
    exit 1
}
"""
_COMMANDS = {
    "srun": """
        nodes=n1,n2,n3
        [[ $* =~ --nodelist=([^ ]*) ]] && nodes=${BASH_REMATCH[1]}
        if [[ $* == *--gres=none* && $SLURM_GPUS_PER_NODE ]]; then  # as before 23.02.5
            echo "srun: error: Unable to create step for job 7: Invalid Trackable RESource (TRES) specification" >&2
            exit 1
        elif [[ $* == *--job-name=sentry* ]]; then
            touch sentries
        elif [[ $* == *launcher*train* ]]; then
            may_fail srun "srun: error: Unable to confirm allocation for job 7"
            echo "$nodes" >>starts
            eval "$(sed -n "$(wc -l <starts)p" events)"
        else
            [[ -e down-during-a-probe ]] && touch down
            may_fail "probe.$nodes"
            [[ -e down ]] && { /bin/sleep 0.5; exit 1; }
            touch probed
            [[ ! -e dead.$nodes ]] && echo "$nodes"
        fi""",
    "squeue": """
        may_fail squeue
        [[ -e down ]] && { [[ $* == *%N ]] && rm down down-during-a-probe; exit 1; }
        case $* in *%T) cat state ;; *%r) cat reason ;; *%N) echo "n[1-3]" ;; esac""",
    "scontrol": """
        may_fail scontrol
        case $* in
        "show hostnames"*) printf 'n%s\\n' 1 2 3 ;;
        "show job"*) echo "JobState=$(<state) Reason=$(<reason) BatchFlag=1 Requeue=1" ;;
        "show node"*) echo "NodeName=$3 NodeAddr=127.0.0.2" ;;
        requeue*)
            [[ -e cancel-before-the-requeue ]] && end_job None
            [[ -e no-requeue ]] && { echo "Requested operation is presently disabled for job 7" >&2; exit 1; }
            [[ $2 == Incomplete && $(<state) != RUNNING ]] && exit
            echo "$*" >>requests; echo PENDING >state; echo BeginTime >reason ;;
        *) echo "$*" >>requests ;;
        esac""",
    "sleep": "exec /bin/sleep 0.05",
    "python3": "true",
}


class Job(NamedTuple):
    status: int
    starts: list[str]
    """The nodes of each start of the ranks."""
    requests: list[str]
    """The calls of scontrol that changed something."""
    output: str


def install(commands, folder):
    """Writes each as a bash program, and returns a PATH that finds them first."""
    (folder / "bin").mkdir(exist_ok=True)
    for name, body in commands.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    return f"{folder}/bin:/usr/bin:/bin"


def running_job(folder):
    """Returns the variables of a job that has just started, and whose state is in files of `folder`."""
    for name, text in {"state": "RUNNING", "reason": "None", "starts": "", "requests": ""}.items():
        (folder / name).write_text(text)
    path = install({name: f'cd "{folder}"{_SHARED}{body}' for name, body in _COMMANDS.items()}, folder)
    nodes = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURMD_NODENAME": "n1", "SLURM_JOB_NUM_NODES": "3"}
    return nodes | {"SLURM_JOB_ID": "7", "PATH": path}


@functools.cache
def script_for(*options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["slurm", "tiny", "--python=python3", *options])
    return printed.getvalue()


def run_job(folder, script, *events, **variables):
    """Event N is a line of bash that runs in place of start N. Later starts succeed."""
    (folder / "events").write_text("\n".join(events))
    in_folder = f'directory="{folder}" log_dir="{folder}/logs"; echo $$ >"{folder}/script-id"\nset -u\n'
    with (folder / "output").open("w") as output:
        command = "bash", "-c", script.replace("\nset -u\n", f"\n{in_folder}", 1)
        done = subprocess.run(command, env=running_job(folder) | variables, stdout=output, stderr=output, timeout=120)
    starts, requests, said = ((folder / name).read_text() for name in ("starts", "requests", "output"))
    return Job(done.returncode, starts.split(), requests.splitlines(), said)
