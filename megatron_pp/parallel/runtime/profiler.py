"""Records a step: a PyTorch profiler trace for each pipeline rank, and the pipeline's measured timeline."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from megatron_pp.device.accelerator import Stopwatch, synchronize
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.parallel.runtime.pipeline_parallel import Pipeline
from megatron_pp.parallel.runtime.timeline import as_svg
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Span, idle_share
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.retry import retried
from megatron_pp.utils import torch_internals

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def measuring_timeline(pipeline: Pipeline, mesh: Mesh) -> Iterator[list[list[Span]]]:
    """The list is filled when the context ends, on rank 0 only, with the first rank of each stage."""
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
    for row in filter(None, mesh.gather_on_first(own)):
        # Ranks leave a collective at slightly different times, but none begins before its first input exists.
        lag = max(0.0, timeline[-1][0].end - row[0].start) if timeline else 0.0
        timeline.append([Span(action, start + lag, end + lag) for action, start, end in row])


def _spans(turn: Sequence[Action], start: float, end: float) -> list[Span]:
    """Only the whole of a pair is timed, so each of its actions gets half."""
    middle = (start + end) / 2
    return [Span(turn[0], start, end)] if len(turn) == 1 else [Span(turn[0], start, middle), Span(turn[1], middle, end)]


@contextlib.contextmanager
def profiling(pipeline: Pipeline, mesh: Mesh, folder: Path) -> Iterator[None]:
    profiler = torch_internals.profiler_of_all_threads if mesh.gains_from_pairs else torch.profiler.profile
    profile = profiler() if mesh.stage.rank == 0 else None
    with profile or contextlib.nullcontext(), measuring_timeline(pipeline, mesh) as timeline:
        yield

    def write_timeline() -> None:
        (folder / "timeline.svg").write_text(as_svg(timeline, folder.name.replace("_", " ")), encoding="utf-8")

    with mesh.failing_together():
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
