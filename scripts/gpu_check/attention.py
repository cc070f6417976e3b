"""Checks and times each attention kernel of the table on packs of 1, 8 and 200 documents, with its peak memory."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gpu_check import figures
from gpu_check.plan import ATTENTION_WIDTHS
from gpu_check.work import problem_of, work_named
from megatron_pp.autotune.measure import seconds_of_a_call, worst_error
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.correctness_checks import RandomTensors
from megatron_pp.device.accelerator import select_device
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.kernels.attention.packed_attention import AttentionKernel, Documents
from megatron_pp.kernels.problem import FORWARD, AttentionShape, Problem
from megatron_pp.kernels.selection import Candidate

ATTENTION = TABLE["attention"]
DOCUMENTS = 1, 8, 200
# The heads of Llama-3 8B, of DeepSeek-V3 at tp=4, and of Qwen3.5.
_SHAPES = AttentionShape(32, 8, 128, 128), AttentionShape(32, 32, 192, 128), AttentionShape(16, 2, 256, 256)
_TOKENS, _TINY_TOKENS = 8192, 400
_TOLERANCE = 0.02
_BACKWARD_FLOPS = 2.5
"""The backward's FLOPs as a multiple of the forward's. This is how attention kernels' speeds are published."""


class Pack:
    """A packed row of random q, k and v. One document takes half, as a workspace may grow with count x longest."""

    def __init__(self, problem: Problem, count: int) -> None:
        shape, tokens, random_tensor = problem.shape, problem.shapes.seq_len, RandomTensors(problem)
        cuts = [tokens // 2 + tokens // 2 * number // (count - 1) for number in range(count - 1)]
        self.lengths = [end - start for start, end in itertools.pairwise([0, *cuts, tokens])]
        self.documents = Documents.find(torch.repeat_interleave(torch.tensor(self.lengths))[None], problem.device)
        sizes = (shape.heads, shape.key_dim), (shape.query_groups, shape.key_dim), (shape.query_groups, shape.value_dim)
        self.inputs = [random_tensor(1, tokens, *each).requires_grad_() for each in sizes]
        self.grad, self._is_forward = (
            random_tensor(1, tokens, shape.heads, shape.value_dim),
            problem.direction == FORWARD,
        )
        self._groups = shape.query_groups
        pairs = sum(length * (length + 1) // 2 for length in self.lengths)
        self.flops = 2 * pairs * shape.heads * (shape.key_dim + shape.value_dim)
        self.flops *= 1 if self._is_forward else _BACKWARD_FLOPS

    def prepare(self, kernel: AttentionKernel) -> Callable[[], Sequence[Tensor]]:
        """Returns a function that runs one direction of the kernel, as a layer does."""
        attend = functools.partial(kernel, *self.inputs, self.documents, None)
        if self._is_forward:
            return lambda: [attend().detach()]
        return functools.partial(torch.autograd.grad, attend(), self.inputs, self.grad, retain_graph=True)

    def error_of(self, results: Sequence[Tensor]) -> float:
        errors = [worst_error(self._last_group(it), exact) for it, exact in zip(results, self._exact, strict=True)]
        return torch.tensor(errors).max().item()  # unlike Python's, this maximum keeps a NaN

    def _last_group(self, heads: Tensor) -> Tensor:
        return heads.detach().chunk(self._groups, dim=2)[-1].float()

    @functools.cached_property
    def _exact(self) -> Sequence[Tensor]:
        """Runs PyTorch's attention in fp32, one document at a time. It takes one query group, to save memory."""
        leaves = [self._last_group(each).requires_grad_() for each in self.inputs]
        documents = zip(*(each.transpose(1, 2).split(self.lengths, dim=2) for each in leaves), strict=True)
        outputs = [scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in documents]
        output = torch.cat(outputs, dim=2).transpose(1, 2)
        return (
            [output.detach()] if self._is_forward else torch.autograd.grad(output, leaves, self._last_group(self.grad))
        )


def kernels_of(problem: Problem) -> Iterator[tuple[Candidate, AttentionKernel]]:
    """Yields each candidate that can run. A backward follows the first forward of the same kernel."""
    of_forward = problem._replace(direction=FORWARD)
    for name, row in ATTENTION.kernels.items():
        if reason := row.why_not(problem) or row.why_not(of_forward):
            figures.show_and_record("skipped", direction=problem.direction, kernel=name, reason=reason)
            continue
        forward = ATTENTION.make(ATTENTION.candidates(name, of_forward)[0], of_forward).forward
        for candidate in ATTENTION.candidates(name, problem):
            own = ATTENTION.make(candidate, problem)
            yield candidate, own if problem.direction == FORWARD else AttentionKernel(forward, own.backward)


def measure(kernel: AttentionKernel, pack: Pack, device: torch.device, is_timed: bool) -> dict[str, Any]:
    try:
        run = pack.prepare(kernel)
        if not (error := pack.error_of(run())) <= _TOLERANCE:
            return {"error": error, "fault": f"it is off by more than {_TOLERANCE}"}
        if not is_timed:
            return {"error": error}
        with tensor_memory(device) as memory:
            run()
        seconds = seconds_of_a_call(device, run)
    except Exception as error:  # a kernel's library may raise anything
        return {"fault": f"it raised {type(error).__name__}: {str(error).strip()[:300]}"}
    return {"ms": 1e3 * seconds, "tflops": pack.flops / seconds / 1e12, "peak_mb": memory.peak / 1e6, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("width", type=int, choices=ATTENTION_WIDTHS)
    parser.add_argument("--tiny", action="store_true", help="few tokens and heads, for a CPU")
    parser.add_argument("--warm-up", action="store_true", help="only fills the compile caches")
    args, device = parser.parse_args(), select_device(0)
    shape = next(each for each in _SHAPES if each.key_dim == args.width)
    if args.tiny:
        shape = shape._replace(heads=2 * shape.heads // shape.query_groups, query_groups=2)
    whole = problem_of(work_named("dense", args.tiny, [f"seq_len={_TINY_TOKENS if args.tiny else _TOKENS}"]), device)
    failed = set()
    for problem in ATTENTION.problems(whole._replace(shapes=whole.shapes._replace(attentions=(shape,)))):
        kernels = list(kernels_of(problem))
        for count in DOCUMENTS:
            pack = Pack(problem, count)
            for candidate, kernel in kernels:
                found = measure(kernel, pack, device, is_timed=not args.warm_up)
                case = {"width": args.width, "direction": problem.direction, "documents": count}
                figures.show_and_record("attention", **case, kernel=str(candidate), **found)
                if "fault" in found:
                    failed.add(str(candidate))
    if failed:
        sys.exit(f"error: these kernels failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
