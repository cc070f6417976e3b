"""How a SLURM job enters a container: by options of srun for pyxis, or by a command before Python for Apptainer."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_pp.errors import ConfigError

RUNTIMES = ("pyxis", "apptainer", "singularity")
SRUN_PREFIXES = ("--container", "--no-container", "--environment")
"""Options of srun that begin so put a step into a container, or say how."""


class Container(NamedTuple):
    runtime: str
    image: str
    mounts: list[str]
    """Each as SOURCE:TARGET, perhaps followed by :OPTIONS. All runtimes take that form."""

    @staticmethod
    def of(image: str, runtime: str | None, mounts: Sequence[str], folders: Iterable[Path]) -> "Container":
        """The job's own `folders` get the paths that they have outside, unless one of the user's `mounts` has them."""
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
        return any(path.is_relative_to(_target(mount)) for mount in self.mounts)

    def srun_options(self, directory: Path) -> list[str]:
        if self.runtime != "pyxis":
            return []
        settings = {"image": self.image, "mounts": ",".join(self.mounts), "workdir": directory}
        return [f"--container-{name}={value}" for name, value in settings.items()]

    def command(self, directory: Path, has_gpus: bool) -> list[str]:
        if self.runtime == "pyxis":
            return []
        binds = [f"--bind={mount}" for mount in self.mounts]
        return [self.runtime, "exec", *["--nv"] * has_gpus, *binds, f"--pwd={directory}", self.image]


def _mount(typed: str) -> str:
    source, *rest = typed.split(":")
    outside = Path(source).expanduser().absolute()
    if not source or "," in f"{outside}{typed}" or len(rest) > 2 or (rest and not rest[0].startswith("/")):
        raise ConfigError(
            f"--mount {typed} is not a mount", advice="write one of /data, /data:/inside or /data:/inside:ro"
        )
    return ":".join([str(outside), *(rest or [str(outside)])])


def _target(mount: str) -> Path:
    return Path(mount.split(":")[1])
