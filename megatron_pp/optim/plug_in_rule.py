"""The update rule of an `OptimizerPlugIn`: tried at start-up, and compiled."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.optim import OptimConfig, UpdateRule
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.utils import torch_internals

Compile = Callable[[Any], Callable[..., Any]]

_TRIAL_ELEMENTS, _TRIAL_CUT, _TRIAL_ROWS = 96, 37, 8
_LONGEST_WARM_UP = 1 << 20  # Inductor chooses its threads and blocks for the first length that it sees


class Scalars(NamedTuple):
    """What changes between updates. As Python numbers, each new value would compile the rule again."""

    lr: Tensor
    step: Tensor
    divisor: Tensor
    """Of the gradient, to clip it."""

    @staticmethod
    def of(lr: float, step: int, divisor: float | None, device: torch.device) -> "Scalars":
        return Scalars(*(torch.full((), x, dtype=torch.float32, device=device) for x in (lr, step, divisor or 1)))


class PlugInRule:
    """Its methods take `tensors`: a weight, its state in the order of the plug-in's names, and its gradient."""

    def __init__(self, cfg: OptimConfig, device: torch.device, compile: Compile | None = None) -> None:
        assert cfg.optimizer is not None
        self._plug_in, self._device = cfg.optimizer, torch.device("cpu") if device.type == "meta" else device
        with self._explaining("in build()"):
            self._rule = self._plug_in.build(cfg)
        if not callable(self._rule):
            raise self._fault(f"built {self._rule!r}; return a function (weight, grad, state, lr, weight_decay, step)")
        self._try_out(cfg.weight_decay)
        self._eager = _on_tensors(self._rule, tuple(self._plug_in.state))
        self._compiled = compile(self._eager) if compile else None

    def update_piece(self, tensors: Sequence[Tensor], weight_decay: float, scalars: Scalars) -> None:
        if self._compiled is None:
            return self._eager(tensors, weight_decay, *scalars)
        pieces = [tensor.detach() for tensor in tensors]  # or Dynamo would also guard on the buckets that they view
        for piece in pieces if len(pieces[0]) > 1 else ():
            torch_internals.mark_dynamic(piece, 0)
        self._compiled(pieces, weight_decay, *scalars)

    def update_matrix(self, tensors: Sequence[Tensor], weight_decay: float, scalars: Scalars) -> None:
        """Eager, as Muon is: each shape would need a graph, and the time goes into multiplications."""
        self._eager(tensors, weight_decay, *scalars)

    @torch.no_grad()
    def warm_up(self, pieces: Iterable[tuple[int, float]]) -> None:
        """Compiles for pieces of these lengths and weight decays, so that a rule that cannot fails before any step."""
        longest = {(weight_decay, length > 1): length for length, weight_decay in sorted(pieces)}
        for (weight_decay, _), length in longest.items() if self._compiled else ():
            count, size = 2 + len(self._plug_in.state), min(length, _LONGEST_WARM_UP)
            tensors = [torch.ones(size, dtype=torch.float32, device=self._device) for _ in range(count)]
            with self._explaining("to compile", "write it in tensor operations, or set model_cfg.compile=None"):
                self.update_piece(tensors, weight_decay, Scalars.of(0.0, 1, None, self._device))

    @torch.no_grad()
    def _try_out(self, weight_decay: float) -> None:
        """A rule that looks across elements would give each layout its own answer."""
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(3, _TRIAL_ELEMENTS, generator=generator, dtype=torch.float32).to(self._device)
        values[:, _TRIAL_CUT:] *= 30  # so that a norm, a mean or a maximum differs between the parts
        for decay in (weight_decay, 0.0):
            whole = self._two_updates(values, decay)
            parts = [self._two_updates(part, decay) for part in values.tensor_split([_TRIAL_CUT], dim=1)]
            if not torch.allclose(whole, torch.cat(parts, dim=1), rtol=1e-4, atol=1e-6, equal_nan=True):
                raise self._fault(
                    "gives another result on a flat tensor than on its two parts, so it would depend on the layout; "
                    "make it element-wise there, with no norm, mean or random number. With `whole_matrices = True` "
                    "it may do more where weight.ndim == 2"
                )
        if self._plug_in.whole_matrices:
            self._two_updates(values.unflatten(1, (_TRIAL_ROWS, -1)), weight_decay)

    def _two_updates(self, values: Tensor, weight_decay: float) -> Tensor:
        """`values` stacks a weight and two gradients. Returns the new weight, stacked with the state."""
        weight, *grads = (row.clone() for row in values)
        state = {name: torch.zeros_like(weight) for name in self._plug_in.state}
        for step, grad in enumerate(grads, 1):
            given, scalars = dict(state), Scalars.of(1.0, step, None, self._device)
            with self._explaining(f"on a trial tensor of shape {list(weight.shape)}"):
                self._rule(weight, grad, given, scalars.lr, weight_decay, scalars.step)
            if replaced := [name for name, tensor in given.items() if tensor is not state.get(name)]:
                raise self._fault(
                    f"assigns to state[{replaced[0]!r}], which would be lost; list the name in its `state`, "
                    "and change that tensor in place, as with copy_()"
                )
        if torch.equal(weight, values[0]) and not torch_internals.was_written(weight):
            raise self._fault("never changes the weight; change it in place, as in weight.sub_(lr * grad)")
        return torch.stack([weight, *state.values()])

    @contextlib.contextmanager
    def _explaining(self, when: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except MegatronPPError:
            raise
        except Exception as error:  # a plug-in is the user's code, and may raise anything
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            advice = advice or (
                "its rule is called as rule(weight, grad, state, lr, weight_decay, step), with scalar tensors for lr "
                f"and step, and the state {tuple(self._plug_in.state)}"
            )
            raise self._fault(f"failed {when}: {cause}; {advice}") from error

    def _fault(self, text: str) -> ConfigError:
        return ConfigError(f"optim_cfg.optimizer={self._plug_in.tag} {text}")


def _on_tensors(rule: UpdateRule, names: tuple[str, ...]) -> Callable[..., None]:
    def update(tensors: Sequence[Tensor], weight_decay: float, lr: Tensor, step: Tensor, divisor: Tensor) -> None:
        weight, *state, grad = tensors
        rule(weight, grad / divisor, dict(zip(names, state, strict=True)), lr, weight_decay, step)

    return update
