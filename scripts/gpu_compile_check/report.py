"""Adds a ledger up, builds its kernels, and finds what is wrong with it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_compile_check.binaries import SHARED_MEMORY_BYTES, Binary, Source, build
from gpu_compile_check.counters import StepCounters
from gpu_compile_check.steps import READ_BACKS

TARGETS = (90, 100)
BLOCK_PARTS = ("block forward", "block backward")
PARTS = (*BLOCK_PARTS, "loss")

Counts = dict[str, dict[str, int]]
"""By part: launches, and bytes by kind."""


class Built(NamedTuple):
    source: Source
    binaries: dict[int, Binary | str]
    """By target. Text says why it did not build."""


def counts_of(ledger: StepCounters) -> Counts:
    return {
        part: {"launches": len(ledger.launches[part])}
        | {
            kind: sum(launch.bytes for launch in ledger.launches[part] if launch.kind == kind)
            for kind in ("matmul", "attention", "other")
        }
        for part in PARTS
    }


def build_all(ledger: StepCounters) -> list[Built]:
    launches = (launch for part in ledger.launches.values() for launch in part)
    sources = {source.key: source for launch in launches for source in launch.sources}
    return [Built(source, {target: try_build(source, target) for target in TARGETS}) for source in sources.values()]


def try_build(source: Source, target: int) -> Binary | str:
    try:
        return build(source, target)
    except Exception as error:  # Triton's front end, its passes and ptxas each raise their own
        return str(error).strip()[-300:]


def faults_of(ledger: StepCounters, built: list[Built]) -> Iterator[str]:
    for reason in ledger.graph_breaks:
        yield f"graph break: {reason}"
    for place in dict.fromkeys(ledger.read_backs):
        if place not in READ_BACKS:
            yield f"read-back in {place}: keep the value on the card, or list it with its reason in READ_BACKS"
    yield from faults_of_binaries(built)


def faults_of_binaries(built: list[Built]) -> Iterator[str]:
    for source, binaries in built:
        for target, binary in binaries.items():
            if isinstance(binary, str):
                yield f"{source.name} does not build for sm_{target}: {binary}"
            elif binary.shared_bytes > SHARED_MEMORY_BYTES:
                yield f"{source.name} needs {binary.shared_bytes:,} bytes of shared memory on sm_{target}"
            elif binary.spilled_bytes and source.is_ours:
                yield f"spill: {source.name} keeps {binary.spilled_bytes} bytes on the stack on sm_{target}"


def describe(ledger: StepCounters, built: list[Built], before: Counts | None, in_detail: bool) -> Iterator[str]:
    counts = counts_of(ledger)
    yield f"  {'':16}{'launches':>9}{'matmul MB':>11}{'attention MB':>14}{'other MB':>10}"
    for part, count in counts.items():
        megabytes = (
            f"{count[kind] / 1e6:{width},.0f}" for kind, width in (("matmul", 11), ("attention", 14), ("other", 10))
        )
        yield f"  {part:16}{count['launches']:9}{''.join(megabytes)}"
        for launch in ledger.launches[part] if in_detail else ():
            yield f"    {launch.bytes / 1e6:9,.1f} MB  {launch.maker:9}{launch.name}"
    if before:
        now, then = (sum(each[part]["other"] for part in BLOCK_PARTS) for each in (counts, before))
        yield f"  the block's other MB: {now / 1e6:,.0f}, {now / then - 1:+.1%} from the stored {then / 1e6:,.0f}"
    for target in TARGETS if built else ():
        binaries = [each.binaries[target] for each in built]
        yield f"  sm_{target}: {_summary([binary for binary in binaries if isinstance(binary, Binary)])}"
        for (source, _), binary in zip(built, binaries, strict=True):
            if isinstance(binary, Binary) and (in_detail or source.is_ours or binary.spilled_bytes):
                yield f"    {binary.registers:3} registers, {binary.spilled_bytes:3} bytes spilled  {source.name[:70]}"
    for place in dict.fromkeys(ledger.read_backs) if in_detail else ():
        yield f"  read-back in {place}: {READ_BACKS.get(place, 'not listed')}"


def _summary(binaries: list[Binary]) -> str:
    most, spilling = max((b.registers for b in binaries), default=0), sum(b.spilled_bytes > 0 for b in binaries)
    return f"{len(binaries)} Triton kernels built, with up to {most} registers; {spilling} spill"


def as_stored(ledger: StepCounters) -> dict[str, Any]:
    """Only the block, with each launch, so that a later count can be compared line by line."""
    counts = counts_of(ledger)
    return {
        part: counts[part] | {"each": [f"{each.bytes} {each.kind} {each.name}" for each in ledger.launches[part]]}
        for part in BLOCK_PARTS
    }
