"""What there is to tune: each operation at each shape and direction, with the candidates that every rank can run."""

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
    operation: str
    problem: Problem
    """It is narrowed to the task's shape and direction."""
    pin: Pin | None
    tiers: list[list[Candidate]] = field(default_factory=list)
    """Each tier starts with the first candidate of each of its kernels, and goes on with their second ones."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a kernel cannot run here, by its name."""
    lacking_on_some_ranks: list[str] = field(default_factory=list)
    """The kernels among those that other ranks could run."""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.operation, self.problem.direction, _described(self.problem.shape)]))

    @property
    def kernel_tiers(self) -> list[list[str]]:
        if self.pin:
            return [[self.pin.kernel]]
        kernels, device = TABLE[self.operation].kernels, self.problem.device
        tiers = Tier.PREFERRED, Tier.FALLBACK
        return [[name for name, kernel in kernels.items() if kernel.tier_on(device) is tier] for tier in tiers]


def find_tasks(
    operations: Iterable[str], problem: Problem, pins: Mapping[str, Pin], trains: bool, mesh: Mesh
) -> list[Task]:
    """Every rank calls it, and gets the same tasks and kernels. A frozen model has no backward to tune."""
    tasks = [
        Task(operation, narrowed, pins.get(operation))
        for operation in operations
        for narrowed in TABLE[operation].problems(problem)
        if trains or narrowed.direction != BACKWARD
    ]
    entered = [(task, name) for task in tasks for tier in task.kernel_tiers for name in tier]
    own = [TABLE[task.operation].kernels[name].why_not(task.problem) for task, name in entered]
    flags = mesh.all_reduce_max(*(flag for reason in own for flag in (reason is not None, reason is None)))
    for (task, name), reason, some_cannot, some_can in zip(entered, own, flags[::2], flags[1::2], strict=True):
        if some_cannot and some_can and (complaint := mesh.first_of(reason)):
            task.reasons[name] = f"on rank {complaint.rank}, {complaint.value}"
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
