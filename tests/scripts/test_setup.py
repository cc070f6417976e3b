"""Tests what scripts/setup.sh installs on each kind of machine, with stand-ins for nvidia-smi, uname and pip."""

import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT

H100, B200, V100 = "9.0", "10.0", "7.0"
# Like pip, it takes any build of a version for a request that names none, and finds named builds only on their index.
PYTHON = r"""
site=$(dirname "$0")/../lib/python3.11/site-packages/torch
set -- "${@:4}"
case "$*" in
    list*) printf 'numpy==2\nnvidia-cudnn-cu13==9\n'; exit;;
    uninstall*) rm -r "$site";;
    *torch==*+*index-url*) found=${3#torch==};;
    *torch==*+*) exit 1;;
    *torch==*) grep -qs "'${3#torch==}" "$site/version.py" || found=${3#torch==}${DEFAULT_BUILD-+cu130};;
esac
[[ -z $found ]] || { mkdir -p "$site"; echo "__version__ = '$found'" > "$site/version.py"; }
echo "$*" >> pip.log
"""


class Machine:
    """A copy of the script, beside an environment whose Python is the stand-in for pip."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "scripts").mkdir()
        for name in ("scripts/setup.sh", "pyproject.toml"):
            shutil.copy(ROOT / name, folder / name)
        for name in ("python", "pip"):
            self.add_program(f".venv/bin/{name}", PYTHON)
        self.add_program("bin/uname", "echo Linux")
        # Only these are on the PATH, so that the real machine's nvidia-smi is never found.
        for name in ("bash", "cksum", "dirname", "grep", "mkdir", "rm", "sed", "sort"):
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def add_program(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{text}\n")
        path.chmod(0o755)

    def add_gpus(self, driver, *capabilities):
        lines = "".join(f"echo '{driver}.65.06, {capability}'\n" for capability in capabilities)
        if driver < 510:
            lines = f"[[ $* != *compute_cap* ]] || {{ echo 'not a valid field'; exit 2; }}\necho {driver}.82.01"
        self.add_program("bin/nvidia-smi", lines)

    def set_up(self, *arguments, **variables):
        """Runs the script. `pip_calls` then has what pip did, and `output` what the script said."""
        (log := self.folder / "pip.log").write_text("")
        command, environment = [self.folder / "scripts/setup.sh", *arguments], {"PATH": f"{self.folder}/bin"}
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        self.pip_calls, self.output = log.read_text().splitlines(), done.stdout + done.stderr
        return done.returncode

    @property
    def installed(self):
        """Returns the version of torch, and the package with its extras."""
        version = (self.folder / ".venv/lib/python3.11/site-packages/torch/version.py").read_text().split("'")[1]
        return version, self.pip_calls[-1].split()[-1]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("driver", "gpus", "torch", "has_note"),
    [
        (580, [H100] * 8, "2.14.1+cu130", False),
        (595, [B200, "8.0"], "2.14.1+cu130", False),
        (535, [H100], "2.14.1+cu126", True),
        (570, ["8.0", "8.6"], "2.14.1+cu126", True),
        (580, [H100, V100], "2.14.1+cu126", False),
        (570, [B200, H100], "2.11.0+cu128", True),
    ],
)
def test_gpus_get_the_newest_torch_that_their_driver_runs_and_the_kernels(machine, driver, gpus, torch, has_note):
    machine.add_gpus(driver, *gpus)
    assert machine.set_up("dev") == 0 and machine.installed == (torch, ".[gpu-kernels,dev]")
    assert ("with 580 or newer" in machine.output) == has_note
    assert machine.set_up("dev") == 0 and (machine.pip_calls, machine.output) == ([], "")


@pytest.mark.parametrize(
    ("driver", "gpus", "variables", "fix"),
    [
        (470, ["8.0"], {}, "update it to 580, or set TORCH_BUILD=cpu"),
        (520, [H100], {}, "update it to 580, or set TORCH_BUILD=cpu"),
        (580, [B200, V100], {}, "Name a build in TORCH_BUILD"),
        (570, [B200], {"TORCH_VERSION": "2.13.0"}, "update it to 580, or unset TORCH_VERSION"),
        (580, [H100], {"TORCH_BUILD": "gpu"}, "use cpu, cuda or"),
    ],
)
def test_what_no_build_runs_on_is_refused_before_any_download(machine, driver, gpus, variables, fix):
    machine.add_gpus(driver, *gpus)
    assert machine.set_up(**variables) == 1 and fix in machine.output and machine.pip_calls == []
    assert machine.set_up(TORCH_BUILD="cpu") == 0 and machine.installed == ("2.13.0+cpu", ".")


def test_a_machine_with_no_working_gpu_gets_the_small_build(machine):
    assert machine.set_up() == 0 and machine.installed == ("2.13.0+cpu", ".") and "note" not in machine.output
    machine.add_program("bin/nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert machine.set_up("dev") == 0 and machine.installed == ("2.13.0+cpu", ".[dev]")
    assert "set TORCH_BUILD=cuda" in machine.output


def test_macos_gets_its_only_build(machine):
    machine.add_program("bin/uname", "echo Darwin")
    assert machine.set_up(DEFAULT_BUILD="") == 0 and machine.installed == ("2.13.0", ".")
    assert machine.set_up(DEFAULT_BUILD="") == 0 and machine.pip_calls == []


def test_another_build_of_the_same_version_is_replaced_with_its_libraries(machine):
    machine.set_up(TORCH_VERSION="2.14.1")
    machine.set_up("dev", TORCH_VERSION="2.14.1")
    for driver, torch in ((550, "2.14.1+cu126"), (580, "2.14.1+cu130")):
        machine.add_gpus(driver, H100)
        assert machine.set_up() == 0 and machine.installed == (torch, ".[gpu-kernels]")
        assert machine.pip_calls[0].endswith("--yes torch nvidia-cudnn-cu13")
    assert machine.set_up("dev") == 0 and machine.installed == ("2.14.1+cu130", ".[gpu-kernels,dev]")


@pytest.mark.parametrize(("build", "torch"), [("cuda", "2.14.1+cu130"), ("cu128", "2.11.0+cu128")])
def test_a_login_node_keeps_the_cuda_build(machine, build, torch):
    machine.set_up(TORCH_BUILD=build)
    assert machine.set_up() == 0 and machine.pip_calls == []
    assert machine.set_up("dev") == 0 and machine.installed == (torch, ".[gpu-kernels,dev]")


def test_a_cpu_build_from_pips_own_settings_does_not_pass_for_a_cuda_build(machine):
    machine.add_gpus(580, H100)
    assert machine.set_up(DEFAULT_BUILD="+cpu") == 1 and "which has no CUDA" in machine.output


def test_the_gpu_extra_asks_for_the_torch_that_the_script_takes(machine):
    machine.add_gpus(580, H100)
    machine.set_up()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["gpu"])
    supported, newest = (it.specifier for it in requirements if it.name == "torch")
    assert machine.installed[0] in supported & newest and "2.13.0" not in newest
