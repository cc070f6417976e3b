"""Each rank's speed, the links between ranks, and those that fall behind their like."""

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

_ROUNDS, _ROUND_SECONDS = 4, 0.25
# Healthy cards of one kind differ by a few percent. Shared CPUs and links differ by much more.
_SLOW_CARD, _SLOW_CPU, _SLOW_LINK = 1.15, 1.6, 2.0
_MOST_NAMED = 16


def same_software(mesh: Mesh) -> Iterator[Finding]:
    ranks_with: dict[str, Member] = {}
    for member, line in mesh.gather((Member.me(mesh.rank), software())):
        ranks_with.setdefault(line, member)
    if len(ranks_with) > 1:
        found = "; ".join(f"{member} has {line}" for line, member in ranks_with.items())
        yield Finding("FAILED", f"the ranks' software differs: {found}; give every node the same environment")


def speeds(mesh: Mesh) -> Iterator[Finding]:
    """All ranks work at once and for a while, so that a card that throttles under load shows."""
    is_cpu = mesh.device.type == "cpu"
    size, elements = (512, 1 << 24) if is_cpu else (8192, 1 << 28)
    matrix = torch.randn(
        size, size, device=mesh.device, generator=torch.Generator(mesh.device).manual_seed(0)
    ).bfloat16()
    matrix = matrix.to(compute_dtype(matrix))
    product, (source, copy) = torch.empty_like(matrix), torch.ones(2, elements, device=mesh.device)
    tasks = {
        "multiplies": (lambda: torch.mm(matrix, matrix, out=product), 2e-12 * size**3, "TFLOP/s"),
        "copies": (lambda: copy.copy_(source), 2e-9 * source.nbytes, "GB/s"),
    }
    members = mesh.gather(Member.me(mesh.rank))
    for verb, (task, work, unit) in tasks.items():
        rates = mesh.gather(work * max(_calls_a_second(task, mesh) for _ in range(_ROUNDS)))
        yield Finding("ok", f"a rank {verb} at {_spread(rates)} {unit}")
        yield from slow_ranks(dict(zip(members, rates, strict=True)), _SLOW_CPU if is_cpu else _SLOW_CARD, verb, unit)


def _calls_a_second(task: Callable[[], object], mesh: Mesh) -> float:
    mesh.all_reduce_max(0)
    calls, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _ROUND_SECONDS:
        task()
        synchronize(mesh.device)
        calls += 1
    return calls / seconds


def slow_ranks(rates: Mapping[Member, float], factor: float, verb: str, unit: str) -> Iterator[Finding]:
    """A node is named in place of its ranks if it has several, and all are slow."""
    usual, nodes = statistics.median_high(rates.values()), _by_node(list(rates))
    for node, members in nodes.items():
        slow = [member for member in members if rates[member] * factor < usual]
        culprits = {f"node {node}": slow[0]} if len(slow) == len(members) > 1 else {str(one): one for one in slow}
        for name, member in culprits.items():
            advice = f"look for other processes or throttling there, or leave {node} out with `--exclude`"
            yield Finding(
                "warning", f"{name} is slow: it {verb} at {rates[member]:.3g} {unit}, not {usual:.3g}; {advice}"
            )


def links(mesh: Mesh) -> Iterator[Finding]:
    if mesh.world_size == 1:
        return
    members = mesh.gather(Member.me(mesh.rank))
    buffer = torch.zeros(1 << (22 if mesh.device.type == "cpu" else 26), device=mesh.device)
    seconds = _best_seconds(lambda: mesh.sum(buffer), mesh)
    rate = 2e-9 * buffer.nbytes * (1 - 1 / mesh.world_size) / max(mesh.all_reduce_max(seconds))
    yield Finding("ok", f"an all-reduce over {mesh.world_size} ranks moves {rate:.3g} GB/s through each")
    nodes = [[member.rank for member in on_node] for on_node in _by_node(members).values()]
    # Each card's own adapter is tried, against the card in the same place of the next node.
    rails = [[node[place] for node in nodes if place < len(node)] for place in range(max(map(len, nodes)))]
    for kind, chains in (("within a node", nodes), ("between nodes", rails)):
        own = {link: rate for turn in (0, 1) for link, rate in _trade_with_neighbour(chains, turn, buffer, mesh)}
        rates = {link: rate for found in mesh.gather(own) for link, rate in found.items()}
        if rates:
            yield Finding("ok", f"a link {kind} carries {_spread(list(rates.values()))} GB/s each way")
            yield from faulty_links(rates, members)


def _trade_with_neighbour(
    chains: Sequence[Sequence[int]], turn: int, buffer: torch.Tensor, mesh: Mesh
) -> Iterator[tuple[Link, float]]:
    """Every other link of each chain is used in a turn. The rate is 0 if other values arrive than were sent."""
    pairs = (pair for chain in chains for pair in zip(chain[turn::2], chain[turn + 1 :: 2], strict=False))
    link = next((pair for pair in pairs if mesh.rank in pair), None)
    partner = sum(link) - mesh.rank if link else None
    arrived = torch.empty_like(buffer.fill_(mesh.rank))

    def trade() -> None:
        if partner is not None:
            both = [dist.P2POp(dist.isend, buffer, partner), dist.P2POp(dist.irecv, arrived, partner)]
            for work in dist.batch_isend_irecv(both):
                work.wait()

    seconds = _best_seconds(trade, mesh)
    if partner is not None:
        yield (partner, mesh.rank), 1e-9 * buffer.nbytes / seconds * bool((arrived == partner).all())


def faulty_links(rates: Mapping[Link, float], members: Sequence[Member]) -> Iterator[Finding]:
    usual = statistics.median_high(rates.values())
    both_ways = {(a, b): min(rate, rates[b, a]) for (a, b), rate in rates.items() if a < b}
    for (a, b), rate in sorted(both_ways.items(), key=lambda item: item[1])[:_MOST_NAMED]:
        name, advice = (
            f"the link between {members[a]} and {members[b]}",
            "check its cable and adapters, or avoid the node",
        )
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
