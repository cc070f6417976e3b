"""Lists the autotuning tasks: each operation, shape and direction, with the candidates that all ranks can run."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from megatron_pp.autotune.pins import Pin
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.rows import Tier
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.problem import BACKWARD, Problem
from megatron_pp.kernels.selection import Candidate


@dataclass(eq=False)
class Task:
    """One operation at one shape and direction, for which the autotuner chooses a winner."""

    operation: str
    problem: Problem
    """The run's problem, narrowed to the task's shape and direction."""
    pin: Pin | None
    tiers: list[list[Candidate]] = field(default_factory=list)
    """The candidates by tier. A tier lists the first setting of each of its kernels, then their second, and so on."""
    reasons: dict[str, str] = field(default_factory=dict)
    """The kernels that cannot run here, each with the reason."""
    lacking_on_some_ranks: list[str] = field(default_factory=list)
    """The kernels in `reasons` that some ranks could run."""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.operation, self.problem.direction, _described(self.problem.shape)]))

    @property
    def kernel_tiers(self) -> list[list[str]]:
        """Returns the names of the kernels to consider, by tier. A pin leaves only one."""
        if self.pin:
            return [[self.pin.kernel]]
        kernels = TABLE[self.operation].kernels
        device = self.problem.device
        tiers = Tier.PREFERRED, Tier.FALLBACK
        return [[name for name, kernel in kernels.items() if kernel.tier_on(device) is tier] for tier in tiers]


def find_tasks(
    operations: Iterable[str], problem: Problem, pins: Mapping[str, Pin], trains: bool, mesh: Mesh
) -> list[Task]:
    """Returns the tasks of these operations. Every rank must call it, and all get the same tasks and kernels.

    A frozen model has no backward to tune.
    """
    tasks = [
        Task(operation, narrowed, pins.get(operation))
        for operation in operations
        for narrowed in TABLE[operation].problems(problem)
        if trains or narrowed.direction != BACKWARD
    ]
    task_kernels = [(task, name) for task in tasks for tier in task.kernel_tiers for name in tier]
    own = [TABLE[task.operation].kernels[name].why_not(task.problem) for task, name in task_kernels]
    # One all-reduce tells, for each kernel, whether some rank cannot run it and whether some rank can.
    flags = mesh.all_reduce_max(*(flag for reason in own for flag in (reason is not None, reason is None)))
    for (task, name), reason, some_cannot, some_can in zip(task_kernels, own, flags[::2], flags[1::2], strict=True):
        if some_cannot and some_can and (failure := mesh.first_of(reason)):
            task.reasons[name] = f"on rank {failure.rank}, {failure.value}"
            task.lacking_on_some_ranks.append(name)
        elif reason:
            task.reasons[name] = reason
    for task in tasks:
        task.tiers = [_candidates(task, tier) for tier in task.kernel_tiers]
    return tasks


def _candidates(task: Task, names: list[str]) -> list[Candidate]:
    by_kernel = [TABLE[task.operation].candidates(name, task.problem) for name in names if name not in task.reasons]
    return [candidate for turn in itertools.zip_longest(*by_kernel) for candidate in turn if candidate]


def _described(shape: object) -> str:
    """Writes a matrix as outputs x inputs, and any other shape as those of its fields that are set."""
    if hasattr(shape, "_asdict"):
        fields = {name: value for name, value in shape._asdict().items() if value}
        return " ".join(name if value is True else f"{name}={value}" for name, value in fields.items())
    return "x".join(map(str, shape)) if isinstance(shape, tuple) else str(shape or "")
