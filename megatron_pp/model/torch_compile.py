"""Applies `torch.compile` to one model's functions, counts its graphs, and warns of recompilation after warm-up."""

import contextlib
import itertools
import logging
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch

from megatron_pp.config.compile import CompileConfig
from megatron_pp.device.accelerator import require_compiler
from megatron_pp.utils import torch_internals

logger = logging.getLogger(__name__)

_copy_numbers = itertools.count()


class Compiler:
    """The compiler of one model. It shares no graphs or limits with the other models in the process."""

    def __init__(self, cfg: CompileConfig, device: torch.device, lengths: int = 1) -> None:
        """Compiles static graphs for each of a run's `lengths` sequence lengths, since dynamic ones are slower."""
        if cfg.backend == "inductor":
            require_compiler(device)
        self.cfg = replace(cfg, dynamic=bool(cfg.dynamic)) if lengths > 1 else cfg
        self._lengths = max(1, lengths)
        self.graphs = 0
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._warm_passes: set[Hashable] = set()
        self._is_warm = False

    @contextlib.contextmanager
    def watching(self, kind_of_pass: Hashable, modes: int = 1) -> Iterator[None]:
        """Surrounds one pass, and warns if it compiles a graph. The first pass of each kind is warm-up, and may.

        `modes` is 2 if training runs some layers without gradients, for which they need more graphs.
        """
        self._is_warm = kind_of_pass in self._warm_passes
        with torch_internals.allowing_more_graphs(self._lengths * modes):
            yield
        self._warm_passes.add(kind_of_pass)

    def compile(self, function: Any) -> Callable[..., Any]:
        """Returns the compiled form of a function. Every call with the same function returns the same one."""
        if function in self._compiled:
            return self._compiled[function]
        # Dynamo keys its cache, recompile limit and shape history on code. With its own copy, this model is
        # not made dynamic, or dropped back to eager, by other models in the process.
        code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copy_numbers)}")
        copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)

        def counting_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            self.graphs += 1
            if self._is_warm:
                cause = torch_internals.last_guard_failure(code) or "a graph break or a new code path"
                logger.warning("compiling graph %d after warm-up, because: %s", self.graphs, cause)
            return torch_internals.compile_graph(self.cfg.backend, self.cfg.mode or "default", graph, inputs)

        self._compiled[function] = torch.compile(
            copy, backend=counting_backend, fullgraph=self.cfg.fullgraph, dynamic=self.cfg.dynamic
        )
        return self._compiled[function]
