"""Loads NVIDIA's CuTe DSL, in which FlashAttention 4 and QuACK are written, and silences its warnings.

The warnings tell the authors of those libraries about changes in later releases of the DSL. They would take dozens of
lines of each rank's log.
"""

import functools
import importlib
import os
import warnings


@functools.cache
def load_cute_dsl() -> None:
    """Imports the DSL and filters its warnings. It must be called before FlashAttention 4 or QuACK is imported."""
    os.environ.setdefault("CUTE_DSL_COMPILER_OPT", "divmod-semantics=legacy")  # the default, spelled out
    importlib.import_module("cutlass")  # it installs a filter that shows its warnings, which ours must come after
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"(quack|flash_attn)\.")
