"""The update rule of an `OptimizerPlugIn`, which is checked at start-up and then compiled."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.optim import OptimConfig, UpdateRule
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.utils import torch_internals

Compile = Callable[[Any], Callable[..., Any]]

# The rule is checked on a tensor of this size: whole, in two parts, and as a matrix.
_TEST_ELEMENTS = 96
_TEST_FIRST_PART = 37
_TEST_ROWS = 8
_LONGEST_WARM_UP = 1 << 20  # Inductor chooses its threads and blocks for the first length that it sees


class Scalars(NamedTuple):
    """The values that change between updates, as tensors. Each new Python number would recompile the rule."""

    lr: Tensor
    step: Tensor
    divisor: Tensor
    """The number that the gradient is divided by, to clip it."""

    @staticmethod
    def of(lr: float, step: int, divisor: float | None, device: torch.device) -> "Scalars":
        return Scalars(*(torch.full((), x, dtype=torch.float32, device=device) for x in (lr, step, divisor or 1)))


class PlugInRule:
    """A plug-in's rule, built, checked and compiled.

    Its methods take `tensors`: a weight, its state in the order of the plug-in's names, and its gradient.
    """

    def __init__(self, cfg: OptimConfig, device: torch.device, compile: Compile | None = None) -> None:
        assert cfg.optimizer is not None
        self._plug_in = cfg.optimizer
        self._device = torch.device("cpu") if device.type == "meta" else device
        with self._reporting_errors("in build()"):
            self._rule = self._plug_in.build(cfg)
        if not callable(self._rule):
            raise self._error(f"built {self._rule!r}; return a function (weight, grad, state, lr, weight_decay, step)")
        self._check(cfg.weight_decay)
        self._eager = _on_tensors(self._rule, tuple(self._plug_in.state))
        self._compiled = compile(self._eager) if compile else None

    def update_piece(self, tensors: Sequence[Tensor], weight_decay: float, scalars: Scalars) -> None:
        """Updates a flat piece of one parameter."""
        if self._compiled is None:
            return self._eager(tensors, weight_decay, *scalars)
        pieces = [tensor.detach() for tensor in tensors]  # or Dynamo would also guard on the buckets that they view
        if len(pieces[0]) > 1:
            for piece in pieces:
                torch_internals.mark_dynamic(piece, 0)
        self._compiled(pieces, weight_decay, *scalars)

    def update_matrix(self, tensors: Sequence[Tensor], weight_decay: float, scalars: Scalars) -> None:
        """Updates a whole matrix, eagerly, as Muon does: each shape would need a graph, and matmuls take the time."""
        self._eager(tensors, weight_decay, *scalars)

    @torch.no_grad()
    def warm_up(self, pieces: Iterable[tuple[int, float]]) -> None:
        """Compiles for pieces of these lengths and weight decays, so that any failure comes before the first step."""
        if self._compiled is None:
            return
        longest = {(weight_decay, length > 1): length for length, weight_decay in sorted(pieces)}
        for (weight_decay, _), length in longest.items():
            count = 2 + len(self._plug_in.state)
            size = min(length, _LONGEST_WARM_UP)
            tensors = [torch.ones(size, dtype=torch.float32, device=self._device) for _ in range(count)]
            with self._reporting_errors("to compile", "write it in tensor operations, or set model_cfg.compile=None"):
                self.update_piece(tensors, weight_decay, Scalars.of(0.0, 1, None, self._device))

    @torch.no_grad()
    def _check(self, weight_decay: float) -> None:
        """Raises ConfigError unless the rule is element-wise. Otherwise each layout would get another result."""
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(3, _TEST_ELEMENTS, generator=generator, dtype=torch.float32).to(self._device)
        values[:, _TEST_FIRST_PART:] *= 30  # so that a norm, a mean or a maximum differs between the parts
        for decay in (weight_decay, 0.0):
            whole = self._two_updates(values, decay)
            parts = [self._two_updates(part, decay) for part in values.tensor_split([_TEST_FIRST_PART], dim=1)]
            if not torch.allclose(whole, torch.cat(parts, dim=1), rtol=1e-4, atol=1e-6, equal_nan=True):
                raise self._error(
                    "gives another result on a flat tensor than on its two parts, so it would depend on the layout; "
                    "make it element-wise there, with no norm, mean or random number. With `whole_matrices = True` "
                    "it may do more where weight.ndim == 2"
                )
        if self._plug_in.whole_matrices:
            self._two_updates(values.unflatten(1, (_TEST_ROWS, -1)), weight_decay)

    def _two_updates(self, values: Tensor, weight_decay: float) -> Tensor:
        """Applies the rule twice to `values`, a weight and two gradients. Returns the new weight and state, stacked."""
        weight, *grads = (row.clone() for row in values)
        state = {name: torch.zeros_like(weight) for name in self._plug_in.state}
        for step, grad in enumerate(grads, 1):
            given = dict(state)
            scalars = Scalars.of(1.0, step, None, self._device)
            with self._reporting_errors(f"on a test tensor of shape {list(weight.shape)}"):
                self._rule(weight, grad, given, scalars.lr, weight_decay, scalars.step)
            if replaced := [name for name, tensor in given.items() if tensor is not state.get(name)]:
                raise self._error(
                    f"assigns to state[{replaced[0]!r}], which would be lost; list the name in its `state`, "
                    "and change that tensor in place, as with copy_()"
                )
        if torch.equal(weight, values[0]) and not torch_internals.was_written(weight):
            raise self._error("never changes the weight; change it in place, as in weight.sub_(lr * grad)")
        return torch.stack([weight, *state.values()])

    @contextlib.contextmanager
    def _reporting_errors(self, when: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except MegatronPPError:
            raise
        except Exception as error:  # a plug-in is the user's code, and may raise anything
            first_line = str(error).strip().partition("\n")[0]
            cause = f"{type(error).__name__}: {first_line}"
            advice = advice or (
                "its rule is called as rule(weight, grad, state, lr, weight_decay, step), with scalar tensors for lr "
                f"and step, and the state {tuple(self._plug_in.state)}"
            )
            raise self._error(f"failed {when}: {cause}; {advice}") from error

    def _error(self, text: str) -> ConfigError:
        return ConfigError(f"optim_cfg.optimizer={self._plug_in.tag} {text}")


def _on_tensors(rule: UpdateRule, names: tuple[str, ...]) -> Callable[..., None]:
    """Returns a function that clips the gradient and applies `rule`, with the arguments that `PlugInRule` passes."""

    def update(tensors: Sequence[Tensor], weight_decay: float, lr: Tensor, step: Tensor, divisor: Tensor) -> None:
        weight, *state, grad = tensors
        rule(weight, grad / divisor, dict(zip(names, state, strict=True)), lr, weight_decay, step)

    return update
