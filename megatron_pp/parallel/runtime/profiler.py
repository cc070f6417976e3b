"""Profiles a step: a PyTorch profiler trace for each pipeline rank, and a picture of the pipeline's timeline."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from megatron_pp.device.accelerator import Stopwatch, synchronize
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.parallel.runtime.pipeline_parallel import Pipeline
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Span, Timeline, duration, idle_share, span_groups
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.retry import retried
from megatron_pp.utils import torch_internals

logger = logging.getLogger(__name__)


_KINDS = {
    "F": ("forward", "#8ab4f8"),
    "B": ("backward", "#f6ae7b"),
    "I": ("input gradient", "#fdd663"),
    "W": ("weight gradient", "#81c995"),
}
# The picture's measures, in pixels: the width of the timeline, the height of a rank's row, and two margins.
_WIDTH = 1200
_ROW = 34
_LEFT = 130
_TOP = 56


@contextlib.contextmanager
def profiling(pipeline: Pipeline, mesh: Mesh, folder: Path) -> Iterator[None]:
    """Profiles the body, and writes the traces and `timeline.svg` into `folder`. All ranks must call it."""
    has_second_thread = pipeline.layout.overlaps_forward_with_backward
    profiler = torch_internals.profiler_of_all_threads if has_second_thread else torch.profiler.profile
    profile = profiler() if mesh.stage.rank == 0 else None
    with profile or contextlib.nullcontext(), measuring_timeline(pipeline, mesh) as timeline:
        yield

    def write_timeline() -> None:
        (folder / "timeline.svg").write_text(as_svg(timeline, folder.name.replace("_", " ")), encoding="utf-8")

    with mesh.sync_errors():
        try:
            if profile:
                retried(lambda: folder.mkdir(parents=True, exist_ok=True))
                profile.export_chrome_trace(str(folder / f"rank_{mesh.rank}.json"))
            if timeline:
                retried(write_timeline)
                logger.info("profile: the pipeline was %.1f%% idle; see %s", 100 * idle_share(timeline), folder)
        except OSError as error:
            if not is_transient(error):
                raise ConfigError(
                    f"cannot write {folder}: {error.strerror}",
                    advice="fix the folder, or unset trainer_cfg.profile_steps",
                ) from error
            logger.warning("cannot write %s (%s); training goes on without this profile", folder, error.strerror)


@contextlib.contextmanager
def measuring_timeline(pipeline: Pipeline, mesh: Mesh) -> Iterator[list[list[Span]]]:
    """Times the pipeline's actions in the body, and gives a list for the timeline.

    The list is filled when the body ends, on rank 0 only. It has a row for the first rank of each stage.
    """
    timeline: list[list[Span]] = []
    mesh.sum(torch.zeros(1, device=mesh.device))  # so that all clocks start together
    synchronize(mesh.device)
    stopwatch: Stopwatch[Sequence[Action]] = Stopwatch(mesh.device)
    pipeline.stopwatch = stopwatch
    try:
        yield timeline
    finally:
        pipeline.stopwatch = None
    own = [span for lap in stopwatch.laps() for span in _spans(*lap)] if mesh.stage.rank == 0 else []
    for row in filter(None, mesh.gather_object(own)):
        # Ranks leave a collective at slightly different times, but none begins before its first input exists.
        lag = max(0.0, timeline[-1][0].end - row[0].start) if timeline else 0.0
        timeline.append([Span(action, start + lag, end + lag) for action, start, end in row])


def _spans(group: Sequence[Action], start: float, end: float) -> list[Span]:
    """Returns the spans of one timing. Two overlapped actions are timed together, so each gets half of the time."""
    if len(group) == 1:
        return [Span(group[0], start, end)]
    middle = (start + end) / 2
    return [Span(group[0], start, middle), Span(group[1], middle, end)]


def as_svg(timeline: Timeline, title: str) -> str:
    """Draws a timeline, whose times are in seconds, with one row for each rank.

    Each box shows its stage and micro-batch. The boxes of an overlapped forward and backward lie one above the other.
    """
    zero = min(row[0].start for row in timeline)
    total = duration(timeline)
    shapes = [f'<text x="8" y="20">{title}: {total:.3g} s, {idle_share(timeline):.1%} idle</text>']
    for index, (name, colour) in enumerate(_KINDS.values()):
        x: float = _LEFT + 140 * index
        shapes.append(f'<rect x="{x}" y="32" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 18}" y="43">{name}</text>')
    for rank, row in enumerate(timeline):
        y = _TOP + rank * _ROW
        busy = sum(span.end - span.start for span in row)
        shapes.append(f'<text x="8" y="{y + 19}">rank {rank}, {1 - busy / total:.0%} idle</text>')
        for group in span_groups(row):
            seconds = group[-1].end - group[0].start
            x = _LEFT + _WIDTH * (group[0].start - zero) / total
            width = _WIDTH * seconds / total
            height = (_ROW - 4) // len(group)
            for index, span in enumerate(group):
                kind, stage, micro_batch = span.action
                name, colour = _KINDS[kind]
                top = y + index * height
                shapes.append(
                    f'<rect x="{x:.1f}" y="{top}" width="{width:.1f}" height="{height}" fill="{colour}" stroke="white">'
                    f"<title>{name}, stage {stage}, micro-batch {micro_batch}: {1000 * seconds:.1f} ms</title></rect>"
                )
                if width > 28:
                    shapes.append(f'<text x="{x + 3:.1f}" y="{top + height // 2 + 4}">{stage}:{micro_batch}</text>')
    size = f'width="{_LEFT + _WIDTH + 10}" height="{_TOP + len(timeline) * _ROW + 6}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([header, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
