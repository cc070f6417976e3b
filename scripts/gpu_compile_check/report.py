"""Adds up a step's counters, builds its kernels, and finds its faults."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_compile_check.binaries import SHARED_MEMORY_BYTES, Binary, Source, build
from gpu_compile_check.counters import Launch, StepCounters
from gpu_compile_check.steps import READ_BACKS

TARGETS = (90, 100)
BLOCK_PARTS = ("block forward", "block backward")
PARTS = (*BLOCK_PARTS, "loss")

Counts = dict[str, dict[str, int]]
"""The number of launches and the bytes of each kind of kernel, for each part of the step."""


class Built(NamedTuple):
    source: Source
    binaries: dict[int, Binary | str]
    """The binary for each target, or a text that says why it did not build."""


def counts_of(counters: StepCounters) -> Counts:
    return {
        part: {"launches": len(counters.launches[part])}
        | {
            kind: sum(launch.bytes for launch in counters.launches[part] if launch.kind == kind)
            for kind in ("matmul", "attention", "other")
        }
        for part in PARTS
    }


def build_all(counters: StepCounters) -> list[Built]:
    launches = (launch for part in counters.launches.values() for launch in part)
    sources = {source.key: source for launch in launches for source in launch.sources}
    return [Built(source, {target: try_build(source, target) for target in TARGETS}) for source in sources.values()]


def try_build(source: Source, target: int) -> Binary | str:
    try:
        return build(source, target)
    except Exception as error:  # Triton's front end, its passes and ptxas each raise their own
        return str(error).strip()[-300:]


def faults_of(counters: StepCounters, built: list[Built]) -> Iterator[str]:
    for reason in counters.graph_breaks:
        yield f"graph break: {reason}"
    for place in dict.fromkeys(counters.read_backs):
        if place not in READ_BACKS:
            yield f"read-back in {place}: keep the value on the GPU, or list it with its reason in READ_BACKS"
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


def describe(counters: StepCounters, built: list[Built], before: Counts | None, in_detail: bool) -> Iterator[str]:
    counts = counts_of(counters)
    yield f"  {'':16}{'launches':>9}{'matmul MB':>11}{'attention MB':>14}{'other MB':>10}"
    for part, count in counts.items():
        megabytes = (
            f"{count[kind] / 1e6:{width},.0f}" for kind, width in (("matmul", 11), ("attention", 14), ("other", 10))
        )
        yield f"  {part:16}{count['launches']:9}{''.join(megabytes)}"
        for launch in counters.launches[part] if in_detail else ():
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
    for place in dict.fromkeys(counters.read_backs) if in_detail else ():
        yield f"  read-back in {place}: {READ_BACKS.get(place, 'not listed')}"


def _summary(binaries: list[Binary]) -> str:
    most, spilling = max((b.registers for b in binaries), default=0), sum(b.spilled_bytes > 0 for b in binaries)
    return f"{len(binaries)} Triton kernels built, with up to {most} registers; {spilling} spill"


def as_stored(counters: StepCounters) -> dict[str, Any]:
    """Returns the block's counts with each launch, so that a later count can be compared line by line."""
    counts = counts_of(counters)
    return {
        part: counts[part] | {"each": [_stored_line(each) for each in counters.launches[part]]} for part in BLOCK_PARTS
    }


def _stored_line(launch: Launch) -> str:
    kind = "traffic" if launch.kind == "communication" else launch.kind  # as stored files spell it
    return f"{launch.bytes} {kind} {launch.name}"
