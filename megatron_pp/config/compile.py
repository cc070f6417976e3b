"""Configures `torch.compile`, and defines the compile levels that supply its defaults."""

from dataclasses import dataclass, replace
from typing import Literal

from megatron_pp.config.schema.origins import Section

CompileLevel = Literal[0, 1, 2, 3]


@dataclass(kw_only=True)
class CompileConfig(Section):
    """These are the arguments of `torch.compile` for each block. They take precedence over `default_compile_level`."""

    fullgraph: bool = False
    """Makes a graph break an error. The built-in blocks have none."""
    mode: Literal["default", "max-autotune-no-cudagraphs"] | None = None
    """The mode of Inductor. CUDA-graph modes are refused, since they overwrite activations that a pipeline still
    holds."""
    dynamic: bool | None = None
    """Whether to compile for dynamic shapes. False compiles for each shape. Unset starts static, and turns dynamic when
    a shape changes."""
    backend: Literal["inductor", "aot_eager", "eager"] = "inductor"
    """The backend of torch.compile. aot_eager and eager trace without generating code, for debugging."""


_LEVELS = {
    1: CompileConfig(mode="default"),
    2: CompileConfig(mode="max-autotune-no-cudagraphs"),
    3: CompileConfig(mode="max-autotune-no-cudagraphs", dynamic=False),
}


def fill_from_level(explicit: CompileConfig | None, level: int) -> CompileConfig | None:
    """Returns `explicit` with its unset values taken from `level`, or None if nothing is to be compiled."""
    if explicit is None or (level == 0 and explicit == CompileConfig()):
        return None
    defaults = _LEVELS[max(level, 1)]
    return replace(
        explicit,
        mode=explicit.mode or defaults.mode,
        dynamic=defaults.dynamic if explicit.dynamic is None else explicit.dynamic,
    )
