"""No login or signature reaches a batch script, and a job that needs one still gets it."""

import os
import subprocess
import sys

import pytest

from megatron_pp import Experiment, cli
from megatron_pp.launch.command_line import run_recipe
from tests.helpers import ROOT
from tests.launch.mock_slurm import install

SECRET = "made-up-secret"
URLS = f"http://me:{SECRET}@127.0.0.1:9/dev.npy", f"http://127.0.0.1:9/dev.npy?X-Amz-Signature={SECRET}"
VARIABLE = "MEGATRON_PP_URL_VALIDATION_DEV"


def slurm(*arguments):
    cli.main(["slurm", "tiny", "--nodes=1", *arguments])


def overrides_in(script):
    settings = script[: script.index("\nset -u")] + '\nprintf "%s\\0" "${arguments[@]:1}"'
    return subprocess.run(["bash"], input=settings, text=True, capture_output=True).stdout.split("\0")[:-1]


@pytest.mark.parametrize("url", URLS)
def test_a_submitted_job_gets_the_url_through_its_environment(url, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", install({"sbatch": f'cd "{tmp_path}"; cat >script; printenv {VARIABLE} >got'}, tmp_path))
    slurm(f"validation.dev={url}", "--submit")
    script = (tmp_path / "script").read_text()
    assert SECRET not in script + "".join(capfd.readouterr())
    monkeypatch.setenv(VARIABLE, (tmp_path / "got").read_text().strip())
    trained = []
    run_recipe(Experiment(), overrides_in(script), trained.append)
    assert url in [path for _, path in trained[0].data_cfg.named_paths()]


def test_a_printed_script_names_the_variable_and_its_job_stops_without_it(capsys):
    slurm(f"validation.dev={URLS[0]}")
    script, warnings = capsys.readouterr()
    assert SECRET not in script + warnings and f"export {VARIABLE} as http://127.0.0.1:9/dev.npy" in warnings
    with pytest.raises(SystemExit):
        run_recipe(Experiment(), overrides_in(script), print)
    assert f"{VARIABLE}, which is not set" in capsys.readouterr().err


def test_the_ready_script_sets_the_variable_itself(tmp_path):
    commands = {
        "megatron-pp": f'exec {sys.executable} -m megatron_pp "$@"',
        "srun": f'echo "$*"; echo "got ${VARIABLE}"',
    }
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "SLURM_JOB_NUM_NODES": "1"}
    command = "bash", ROOT / "scripts/train.sbatch", "tiny", f"validation.dev={URLS[0]}"
    environment = os.environ | job | {"PATH": install(commands, tmp_path)}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert f"got {URLS[0]}\n" in done.stdout and (done.stdout + done.stderr).count(SECRET) == 1, done


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize(
    "flag",
    [
        *("--container={}", "--wrapper=env PROXY={}", "--srun=--comment={}", "--sbatch=--comment={}"),
        *("--job-name=for {}", "--mount=/data:/{}", "--setup=curl '{}'"),
        "--setup-file=lines.sh",
    ],
)
def test_a_secret_in_a_flag_is_refused(flag, url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.sh").write_text(f"if true; then\n  export HTTPS_PROXY='{url}'\nfi\n")
    with pytest.raises(SystemExit):
        slurm(flag.format(url))
    script, message = capsys.readouterr()
    assert not script and SECRET not in message and "would be stored in the job's script" in message


def test_a_job_that_would_not_get_the_variable_is_refused(capsys):
    with pytest.raises(SystemExit):
        slurm(f"validation.dev={URLS[0]}", "--sbatch=--export=NONE")
    assert f"{VARIABLE}, which sbatch's --export leaves out" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag",
    [
        f"--container=docker://nvcr.io/nvidia/pytorch:25.01@sha256:{'0a' * 32}",
        "--container=docker://me@nvcr.io#nvidia/pytorch:25.01",
        "--setup=export HTTPS_PROXY=http://$USER:${PASSWORD}@proxy:3128",
        "--setup=export HTTPS_PROXY=http://proxy:$PORT",
    ],
)
def test_what_only_looks_like_a_login_is_kept(flag, capsys):
    slurm(flag)
    assert flag.partition("=")[2] in capsys.readouterr().out
