"""Lists the optional libraries that kernels call, and builds the command that installs the missing ones."""

import importlib.machinery
import importlib.metadata
import importlib.util
import shlex
import sys
from collections.abc import Iterable
from typing import NamedTuple


class Library(NamedTuple):
    """An optional library, with the module to import and the package to install."""

    module: str
    package: str
    versions: str | None = None
    """The releases that the `gpu-kernels` extra asks for, or None if the library is not part of it."""
    companions: tuple[str, ...] = ()
    """The requirements that the extra adds for it, where the library's own are too loose."""

    def why_missing(self) -> str | None:
        """Returns a message if the library is not installed, and otherwise None.

        It does not import the library: one that is installed but does not load should fail its check with a warning.
        """
        parent, _, child = self.module.partition(".")
        spec = importlib.util.find_spec(parent)
        if spec and child:
            spec = importlib.machinery.PathFinder.find_spec(child, spec.submodule_search_locations or [])
        return None if spec else f"it needs {self.package}, which is not installed"


_CUTE_DSL = "nvidia-cutlass-dsl[cu13]~=4.9.1"

TRITON = Library("triton", "triton")
FLASH3 = Library("flash_attn_3", "flash_attn_3")
FLASH4 = Library("flash_attn.cute", "flash-attn-4", "==4.0.0b43", (_CUTE_DSL,))
CUDNN_FRONTEND = Library("cudnn", "nvidia-cudnn-frontend", "~=1.35.1")
FLA = Library("fla.ops", "fla-core", "~=0.6.2")
QUACK = Library("quack", "quack-kernels", "==0.6.5", (_CUTE_DSL,))

LIBRARIES = TRITON, FLASH3, FLASH4, CUDNN_FRONTEND, FLA, QUACK
_OTHER_PACKAGES = "nvidia-cutlass-dsl", "torchao", "transformer_engine", "apex"


def library_versions() -> dict[str, str]:
    """Returns the version of each kernel library that is installed."""
    names = *(library.package for library in LIBRARIES), *_OTHER_PACKAGES
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def install_command(libraries: Iterable[Library]) -> str:
    """Returns a shell command that installs these libraries into the environment of this process."""
    requirements = (each for lib in libraries for each in (f"{lib.package}{lib.versions}", *lib.companions))
    return shlex.join([sys.executable, "-m", "pip", "install", *dict.fromkeys(requirements)])
