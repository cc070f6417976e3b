"""Times training steps of a few real-size blocks on one device; prints tokens/s, MFU and where a step's time goes."""

import contextlib
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

from gpu_check import dispatch, figures
from gpu_check.results import OURS
from gpu_check.work import MODELS, OPTIM, Work, argument_parser, time_steps, work_of
from megatron_pp import ConfigError, PackedModel, ParallelConfig
from megatron_pp.device.accelerator import select_device, synchronize
from megatron_pp.device.fp8_support import why_no_matmul
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.utils import torch_internals
from megatron_pp.utils.terminal import log_to_terminal

_COSTLIEST = 15


def main() -> None:
    parser = argument_parser(__doc__, MODELS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as fp8=true or kernels.attention=cudnn")
    parser.add_argument("--dispatch", choices=["overlapped", "in-turn"], help="sends the experts' tokens through NCCL")
    parser.add_argument("--trace", type=Path, help="a .json.gz file for Perfetto")
    args, device = parser.parse_intermixed_args(), select_device(0)
    if args.trace and not args.trace.parent.is_dir():
        parser.error(f"--trace {args.trace} is not in a folder that exists; make the folder first")
    tune_process(device, threads=None)
    try:
        work = work_of(args, args.overrides)
        if args.dispatch and not work.cfg.moe:
            parser.error(f"--dispatch needs a model with experts, and {args.model} has none")
        if work.cfg.fp8 and (reason := why_no_matmul(work.cfg.fp8_recipe or "row", device)):
            figures.cannot_run_here(reason)
        with log_to_terminal(rank=0), dispatch.group_of_one_rank(device) if args.dispatch else contextlib.nullcontext():
            measure(work, Mesh(ParallelConfig()), args.dispatch, args.trace)
    except ConfigError as error:
        sys.exit(f"error: {error}")


@torch.no_grad()
def build_model(work: Work, mesh: Mesh) -> PackedModel:
    """Builds the model. A frozen base is initialised on the device, since the host would take minutes for 8B."""
    is_frozen = work.cfg.lora is not None
    model = PackedModel(work.cfg, OPTIM, init_weights=not is_frozen, mesh=mesh, workload=work.workload)
    generator = torch.Generator(mesh.device).manual_seed(0)
    for name, parameter in model.named_parameters() if is_frozen else ():
        if parameter.requires_grad or name.endswith("bias"):
            continue
        if parameter.ndim == 1:
            parameter.fill_(1)
        else:
            parameter.normal_(std=work.cfg.init_std, generator=generator)
    return model


def measure(work: Work, mesh: Mesh, dispatching: str | None, trace: Path | None) -> None:
    started, graphs = time.perf_counter(), []
    model = build_model(work, mesh)
    details = {"start_up_seconds": time.perf_counter() - started, "state_dtype": "float32", "kernels": model.kernels}
    if work.cfg.fp8:
        details |= {"fp8": True, "recipe": model.model_cfg.fp8_recipe}
    if dispatching:
        dispatch.force_dispatch(model, overlaps=dispatching == "overlapped")
        details["overlapped_pairs"] = dispatch.overlapped_pairs(model, work.workload.micro_batches)

    def step(batches: list[Tensor]) -> float:
        loss = model.forward_backward(batches).loss
        model.optimizer_step()
        graphs.append(model.compiled_graphs)
        return loss

    time_steps(step, work, mesh.device, OURS, **details)
    if not work.steps:
        return
    with torch_internals.profiler_of_all_threads() as profile:
        step(work.batches())
        synchronize(mesh.device)
    report_costliest(profile, on_cpu=mesh.device.type == "cpu")
    if trace:
        profile.export_chrome_trace(str(trace))
    if graphs[-1] != graphs[0]:
        sys.exit(f"error: nothing may compile after the first step, and graphs went from {graphs[0]} to {graphs[-1]}")


def report_costliest(profile: torch.profiler.profile, on_cpu: bool) -> None:
    events = [event for event in profile.key_averages() if not event.is_user_annotation]
    if on_cpu:
        times = {event.key: (event.self_cpu_time_total, event.count) for event in events}
    else:
        kernels = (event for event in events if event.device_type == torch.autograd.DeviceType.CUDA)
        times = {event.key: (event.self_device_time_total, event.count) for event in kernels}
    total = sum(taken for taken, _ in times.values())
    all_to_alls = sum(event.count for event in events if event.key == "c10d::alltoall_base_")
    figures.record("profile", busy_ms=total / 1e3, launches=sum(n for _, n in times.values()), all_to_alls=all_to_alls)
    print(f"the costliest of {total / 1e3:,.0f} ms of work in one step:")
    for name, (taken, count) in sorted(times.items(), key=lambda item: -item[1][0])[:_COSTLIEST]:
        print(f"  {taken / total:6.1%} {count:6} x  {name[:100]}")
        figures.record("kernel_time", share=taken / total, ms=taken / 1e3, launches=count, name=name[:100])


if __name__ == "__main__":
    main()
