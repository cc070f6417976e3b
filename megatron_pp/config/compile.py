"""Compilation settings and the levels that fill them in."""

from dataclasses import dataclass, replace
from typing import Literal

from megatron_pp.config.schema.origins import Section

CompileLevel = Literal[0, 1, 2, 3]


@dataclass(kw_only=True)
class CompileConfig(Section):
    """Arguments of `torch.compile` for each block. What is set here wins over `default_compile_level`."""

    fullgraph: bool = False
    """Make a graph break an error. The built-in blocks have none."""
    mode: Literal["default", "max-autotune-no-cudagraphs"] | None = None
    """Inductor's mode. CUDA-graph modes are refused: they overwrite activations that a pipeline still holds."""
    dynamic: bool | None = None
    """True compiles for any shape; false compiles for each shape. Unset starts static and widens on a change."""
    backend: Literal["inductor", "aot_eager", "eager"] = "inductor"
    """aot_eager and eager trace without generating code, for debugging."""


_LEVELS = {
    1: CompileConfig(mode="default"),
    2: CompileConfig(mode="max-autotune-no-cudagraphs"),
    3: CompileConfig(mode="max-autotune-no-cudagraphs", dynamic=False),
}


def fill_from_level(explicit: CompileConfig | None, level: int) -> CompileConfig | None:
    """The settings to compile with, or None for no compilation."""
    if explicit is None or (level == 0 and explicit == CompileConfig()):
        return None
    defaults = _LEVELS[max(level, 1)]
    return replace(
        explicit,
        mode=explicit.mode or defaults.mode,
        dynamic=defaults.dynamic if explicit.dynamic is None else explicit.dynamic,
    )
