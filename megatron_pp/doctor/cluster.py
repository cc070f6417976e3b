"""Checks the cluster: it measures each rank's speed and each link's bandwidth, and names those that fall behind."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from megatron_pp.device.accelerator import synchronize
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.doctor.finding import Finding
from megatron_pp.doctor.machine import software
from megatron_pp.fault_tolerance.watchdog.abort_reasons import Member
from megatron_pp.kernels.linear.matmul import compute_dtype

Link = tuple[int, int]

_ROUNDS = 4
_ROUND_SECONDS = 0.25
# Something is slow if the median is this many times as fast. Healthy GPUs of one kind differ by a few percent, while
# shared CPUs and links differ by much more.
_SLOW_GPU = 1.15
_SLOW_CPU = 1.6
_SLOW_LINK = 2.0
_MAX_LINKS_NAMED = 16


def same_software(mesh: Mesh) -> Iterator[Finding]:
    """Yields a failure if the ranks have different versions of Python, torch or a kernel library."""
    ranks_with: dict[str, Member] = {}
    for member, line in mesh.gather((Member.me(mesh.rank), software())):
        ranks_with.setdefault(line, member)
    if len(ranks_with) > 1:
        found = "; ".join(f"{member} has {line}" for line, member in ranks_with.items())
        yield Finding("FAILED", f"the ranks' software differs: {found}; give every node the same environment")


def speeds(mesh: Mesh) -> Iterator[Finding]:
    """Measures each rank's matmul throughput and memory bandwidth, and warns of slow ranks.

    All ranks work at once and for a while, so that a GPU which throttles under load shows.
    """
    is_cpu = mesh.device.type == "cpu"
    size, elements = (512, 1 << 24) if is_cpu else (8192, 1 << 28)
    matrix = torch.randn(
        size, size, device=mesh.device, generator=torch.Generator(mesh.device).manual_seed(0)
    ).bfloat16()
    matrix = matrix.to(compute_dtype(matrix))
    output = torch.empty_like(matrix)
    source, copy = torch.ones(2, elements, device=mesh.device)
    tasks = {
        "multiplies": (lambda: torch.mm(matrix, matrix, out=output), 2e-12 * size**3, "TFLOP/s"),
        "copies": (lambda: copy.copy_(source), 2e-9 * source.nbytes, "GB/s"),
    }
    members = mesh.gather(Member.me(mesh.rank))
    for verb, (task, work, unit) in tasks.items():
        rates = mesh.gather(work * max(_calls_per_second(task, mesh) for _ in range(_ROUNDS)))
        yield Finding("ok", f"a rank {verb} at {_spread(rates)} {unit}")
        yield from slow_ranks(dict(zip(members, rates, strict=True)), _SLOW_CPU if is_cpu else _SLOW_GPU, verb, unit)


def _calls_per_second(task: Callable[[], object], mesh: Mesh) -> float:
    mesh.all_reduce_max(0)  # a barrier
    calls = 0
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < _ROUND_SECONDS:
        task()
        synchronize(mesh.device)
        calls += 1
    return calls / seconds


def slow_ranks(rates: Mapping[Member, float], factor: float, verb: str, unit: str) -> Iterator[Finding]:
    """Warns of each rank whose rate is `factor` times below the median, or of its node if all there are slow."""
    usual = statistics.median_high(rates.values())
    for node, members in _by_node(list(rates)).items():
        slow = [member for member in members if rates[member] * factor < usual]
        named = {f"node {node}": slow[0]} if len(slow) == len(members) > 1 else {str(one): one for one in slow}
        for name, member in named.items():
            advice = f"look for other processes or throttling there, or leave {node} out with `--exclude`"
            yield Finding(
                "warning", f"{name} is slow: it {verb} at {rates[member]:.3g} {unit}, not {usual:.3g}; {advice}"
            )


def links(mesh: Mesh) -> Iterator[Finding]:
    """Measures the bandwidth of an all-reduce, and of the links between neighbours within and between nodes."""
    if mesh.world_size == 1:
        return
    members = mesh.gather(Member.me(mesh.rank))
    buffer = torch.zeros(1 << (22 if mesh.device.type == "cpu" else 26), device=mesh.device)
    seconds = _best_seconds(lambda: mesh.sum(buffer), mesh)
    rate = 2e-9 * buffer.nbytes * (1 - 1 / mesh.world_size) / max(mesh.all_reduce_max(seconds))
    yield Finding("ok", f"an all-reduce over {mesh.world_size} ranks moves {rate:.3g} GB/s through each")
    nodes = [[member.rank for member in on_node] for on_node in _by_node(members).values()]
    # A rail is the GPUs with the same index on each node. Measuring along the rails tries each GPU's network adapter.
    rails = [[node[place] for node in nodes if place < len(node)] for place in range(max(map(len, nodes)))]
    for kind, chains in (("within a node", nodes), ("between nodes", rails)):
        own = {link: rate for turn in (0, 1) for link, rate in _exchange_with_neighbour(chains, turn, buffer, mesh)}
        rates = {link: rate for found in mesh.gather(own) for link, rate in found.items()}
        if rates:
            yield Finding("ok", f"a link {kind} carries {_spread(list(rates.values()))} GB/s each way")
            yield from faulty_links(rates, members)


def _exchange_with_neighbour(
    chains: Sequence[Sequence[int]], turn: int, buffer: torch.Tensor, mesh: Mesh
) -> Iterator[tuple[Link, float]]:
    """Swaps `buffer` with a neighbour in this rank's chain, and yields that link with its GB/s.

    Turn 0 uses the even links of each chain, and turn 1 the odd ones. The rate is 0 if the values arrive corrupted.
    """
    pairs = (pair for chain in chains for pair in zip(chain[turn::2], chain[turn + 1 :: 2], strict=False))
    link = next((pair for pair in pairs if mesh.rank in pair), None)
    partner = sum(link) - mesh.rank if link else None
    arrived = torch.empty_like(buffer.fill_(mesh.rank))

    def exchange() -> None:
        if partner is not None:
            both = [dist.P2POp(dist.isend, buffer, partner), dist.P2POp(dist.irecv, arrived, partner)]
            for work in dist.batch_isend_irecv(both):
                work.wait()

    seconds = _best_seconds(exchange, mesh)
    if partner is not None:
        is_intact = bool((arrived == partner).all())
        yield (partner, mesh.rank), 1e-9 * buffer.nbytes / seconds if is_intact else 0.0


def faulty_links(rates: Mapping[Link, float], members: Sequence[Member]) -> Iterator[Finding]:
    """Yields a failure for each link that corrupts data, and a warning for each slow one, worst first."""
    usual = statistics.median_high(rates.values())
    both_ways = {(a, b): min(rate, rates[b, a]) for (a, b), rate in rates.items() if a < b}
    for (a, b), rate in sorted(both_ways.items(), key=lambda item: item[1])[:_MAX_LINKS_NAMED]:
        name = f"the link between {members[a]} and {members[b]}"
        advice = "check its cable and adapters, or avoid the node"
        if not rate:
            yield Finding("FAILED", f"{name} changes the values that it carries; {advice}")
        elif rate * _SLOW_LINK < usual:
            yield Finding("warning", f"{name} is slow: {rate:.3g} GB/s, not {usual:.3g}; {advice}")


def _best_seconds(task: Callable[[], object], mesh: Mesh) -> float:
    seconds = []
    for _ in range(_ROUNDS):
        mesh.all_reduce_max(0)  # so that nobody's clock runs while it waits for a partner
        started = time.perf_counter()
        task()
        synchronize(mesh.device)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _by_node(members: Sequence[Member]) -> dict[str, list[Member]]:
    nodes = defaultdict(list)
    for member in members:
        nodes[member.node].append(member)
    return nodes


def _spread(rates: Sequence[float]) -> str:
    return f"{min(rates):.3g} to {max(rates):.3g}" if len(rates) > 1 else f"{rates[0]:.3g}"
