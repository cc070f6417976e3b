"""Runs a SLURM job in a container, through options of srun for pyxis, or through a wrapper command for Apptainer."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_pp.errors import ConfigError

RUNTIMES = ("pyxis", "apptainer", "singularity")
SRUN_PREFIXES = ("--container", "--no-container", "--environment")
"""The options of srun with these prefixes put a job step into a container, or configure that container."""


class Container(NamedTuple):
    """A container image, with the runtime that starts it and the folders that are mounted in it."""

    runtime: str
    image: str
    mounts: list[str]
    """Each mount has the form SOURCE:TARGET[:OPTIONS], which all runtimes take."""

    @staticmethod
    def of(image: str, runtime: str | None, mounts: Sequence[str], folders: Iterable[Path]) -> "Container":
        """Returns a container with the user's `mounts`, and with the job's own `folders` at their outside paths.

        A folder that lies inside one of the mounts gets no mount of its own.
        """
        file = Path(image).expanduser()
        runtime = runtime or ("apptainer" if file.suffix == ".sif" or file.is_dir() else "pyxis")
        container = Container(runtime, str(file.absolute()) if file.exists() else image, list(map(_mount, mounts)))
        for folder in sorted(folders):  # parents come first
            if container.sees(folder):
                continue
            if set(",:") & set(str(folder)):
                raise ConfigError(
                    f"a container cannot mount {folder}, whose path has a comma or a colon", advice="use another"
                )
            container.mounts.append(f"{folder}:{folder}")
        container.mounts.sort(key=_target)  # else a parent would hide what was mounted inside it
        return container

    def sees(self, path: Path) -> bool:
        """Returns whether `path`, as seen inside the container, lies in one of the mounts."""
        return any(path.is_relative_to(_target(mount)) for mount in self.mounts)

    def srun_options(self, directory: Path) -> list[str]:
        """Returns the options of srun that enter the container. Only pyxis has any."""
        if self.runtime != "pyxis":
            return []
        settings = {"image": self.image, "mounts": ",".join(self.mounts), "workdir": directory}
        return [f"--container-{name}={value}" for name, value in settings.items()]

    def command(self, directory: Path, has_gpus: bool) -> list[str]:
        """Returns the command that goes before the job's Python to enter the container. Pyxis needs none."""
        if self.runtime == "pyxis":
            return []
        binds = [f"--bind={mount}" for mount in self.mounts]
        gpu_options = ["--nv"] if has_gpus else []
        return [self.runtime, "exec", *gpu_options, *binds, f"--pwd={directory}", self.image]


def _mount(typed: str) -> str:
    """Returns a `--mount` as SOURCE:TARGET[:OPTIONS]. The source is made absolute, and is the default target."""
    source, *rest = typed.split(":")
    outside = Path(source).expanduser().absolute()
    if not source or "," in f"{outside}{typed}" or len(rest) > 2 or (rest and not rest[0].startswith("/")):
        raise ConfigError(
            f"--mount {typed} is not a mount", advice="write one of /data, /data:/inside or /data:/inside:ro"
        )
    return ":".join([str(outside), *(rest or [str(outside)])])


def _target(mount: str) -> Path:
    return Path(mount.split(":")[1])
