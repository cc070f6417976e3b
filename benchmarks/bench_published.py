"""Times a LoRA step and `logprobs` on a published model, on one core, with megatron_pp and with transformers and peft.

Each row is one document whose first three quarters are a prompt, without targets. Every trainer starts from the same
adapter on all projections, and must give the loss and log-probabilities of transformers in fp32 before it is timed.
`logprobs` runs with the adapter, as for the policy of a DPO or RL step, and on the base alone, as for its reference.
There the peer is plain transformers, which is also what merging the adapter would give it.

The peer gets `logits_to_keep`, no attention mask (its fastest attention), no cache, fused AdamW and our allocator
settings. Each of its precisions is timed separately, since all would not fit in memory together. In each, it runs
eager and compiled, in turns with megatron_pp, so that a busy machine slows them alike. The last lines compare us with
the peer that did best. The short form has only eager transformers, in its fastest precision.
"""

import argparse
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness.common import MIB, Remote, hardware, median_and_range, usable_cores
from harness.short import parse_with_short_form
from harness.trainers import OPTIM, WARM_UP_STEPS, PeerSetting, fused_adamw
from torch import Tensor

from megatron_pp import LoRAConfig, MegatronPPModelConfig, PackedModel, apply_lora_to_model
from megatron_pp.device.accelerator import HOST, peak_memory_bytes
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET

OURS, PEER = "megatron_pp", "transformers"
TASKS = {"LoRA step": "step", "logprobs": "logprobs", "base logprobs": "base_logprobs"}
TEXT = Path(__file__).parent.parent / "docs" / "tutorial.md"
PRECISIONS = ("float32", "autocast", "bfloat16", "bfloat16+fp32")
"""The last is a bf16 base with fp32 adapters, which is peft's default."""
TRIAL_TOKENS = 129
MOST_LOSS_ERROR, MOST_MEAN_LOGPROB_ERROR = 0.05, 0.1  # in nats; they leave room for bf16

Rows = list[list[list[int]]]
"""Tokens by micro-batch, row and position. They go between processes as lists."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    sizes = {"seq-len": 512, "micro-batch-size": 1, "micro-batches": 1, "rank": 16, "steps": 7}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--masked", type=float, default=0.75, help="the share of each row that has no target")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, help="the peer's; unset, a short trial chooses")
    parser.add_argument("--whole-graph", action="store_true", help="compile the peer as one graph, not layer by layer")
    parser.add_argument("--cpu-time", action="store_true", help="time by the process's CPU time, on a busy machine")
    args = parse_with_short_form(parser, steps=3)
    if not 0 <= args.masked < 1:
        parser.error("--masked must be at least 0 and below 1")
    return args


def load_base(args: argparse.Namespace, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_cache=False)


def save_adapter(args: argparse.Namespace, folder: str) -> None:
    """Saves the starting adapter. Its B is not zero, so that a trainer that ignored it would fail the check."""
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = peft.get_peft_model(load_base(args, torch.float32), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.04)
    model.save_pretrained(folder)


def tokens_of_the_text(args: argparse.Namespace) -> Tensor:
    import transformers

    return torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(TEXT.read_text())["input_ids"])


class TimedTrainer:
    """A trainer whose methods take micro-batches of [batch, seq + 1] tokens. The last `answer` are the targets."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, usable_cores()[-1:])
        tune_process(HOST, 1)

    def step(self, batches: list[Tensor], answer: int) -> float:
        """Runs the forward, the backward and the update. Returns the mean loss."""
        raise NotImplementedError

    def logprobs(self, batches: list[Tensor], answer: int) -> list[list[float]]:
        """Returns the targets' log-probabilities, row by row."""
        raise NotImplementedError

    def base_logprobs(self, batches: list[Tensor], answer: int) -> list[list[float]]:
        """Returns the same without the adapter."""
        raise NotImplementedError

    def timed(self, task: str, rows: Rows) -> tuple[float, Any]:
        """Returns tokens a second, prompts included, and the task's result."""
        tokens = torch.tensor(rows)
        answer = max(1, round((tokens.shape[-1] - 1) * (1 - self.args.masked)))
        clock: Callable[[], float] = time.process_time if self.args.cpu_time else time.perf_counter
        started = clock()
        result = getattr(self, task)(list(tokens), answer)
        return tokens[..., 1:].numel() / (clock() - started), result

    def peak_memory(self) -> int:
        return peak_memory_bytes(HOST)


class Ours(TimedTrainer):
    def __init__(self, args: argparse.Namespace, adapter: str) -> None:
        super().__init__(args)
        self.base = PackedModel(MegatronPPModelConfig(pretrained=args.model))
        self.model = apply_lora_to_model(self.base, LoRAConfig(adapter=adapter), OPTIM)

    def step(self, batches: list[Tensor], answer: int) -> float:
        loss = self.model.forward_backward([self._masked(batch, answer) for batch in batches]).loss
        self.model.optimizer_step()
        return loss

    def logprobs(self, batches: list[Tensor], answer: int) -> list[list[float]]:
        return self._logprobs(self.model, batches, answer)

    def base_logprobs(self, batches: list[Tensor], answer: int) -> list[list[float]]:
        return self._logprobs(self.base, batches, answer)

    def _logprobs(self, model: PackedModel, batches: list[Tensor], answer: int) -> list[list[float]]:
        found = model.logprobs([self._masked(batch, answer) for batch in batches])
        return torch.cat(found)[:, -answer:].tolist()

    @staticmethod
    def _masked(batch: Tensor, answer: int) -> dict[str, Tensor]:
        targets = batch[:, 1:].clone()
        targets[:, :-answer] = NO_TARGET
        return {"input_ids": batch[:, :-1], "targets": targets}


class Peer(TimedTrainer):
    def __init__(self, args: argparse.Namespace, adapter: str, precision: str, compiled: bool) -> None:
        import peft

        super().__init__(args)
        setting = PeerSetting(precision.removesuffix("+fp32"), compiled)
        self.base, self.setting = load_base(args, setting.dtype), setting
        self.model = peft.PeftModel.from_pretrained(
            load_base(args, setting.dtype), adapter, is_trainable=True, autocast_adapter_dtype="+fp32" in precision
        )
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = fused_adamw(self.parameters)
        self.picked, self.at_targets = self._picked, logprobs_at
        if setting.compiled and args.whole_graph:
            self.picked = torch.compile(self._picked, dynamic=False)
        elif setting.compiled:
            self.at_targets = torch.compile(logprobs_at, dynamic=False)
            for decoder in (self.base.model, self.model.get_base_model().model):
                for module in (*decoder.layers, decoder.norm):
                    module.compile(dynamic=False)

    def _picked(self, model: Any, ids: Tensor, targets: Tensor) -> Tensor:
        with self.setting.autocast(HOST):
            return self.at_targets(model(input_ids=ids, logits_to_keep=targets.shape[1]).logits, targets)

    def step(self, batches: list[Tensor], answer: int) -> float:
        total = 0.0
        for batch in batches:
            loss = -self.picked(self.model, batch[:, :-1], batch[:, -answer:]).mean() / len(batches)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self.parameters, OPTIM.clip_grad, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    def logprobs(self, batches: list[Tensor], answer: int) -> list[list[float]]:
        return self._logprobs(self.model, batches, answer)

    def base_logprobs(self, batches: list[Tensor], answer: int) -> list[list[float]]:
        return self._logprobs(self.base, batches, answer)

    @torch.no_grad()
    def _logprobs(self, model: Any, batches: list[Tensor], answer: int) -> list[list[float]]:
        return torch.cat([self.picked(model, batch[:, :-1], batch[:, -answer:]) for batch in batches]).tolist()


def logprobs_at(logits: Tensor, targets: Tensor) -> Tensor:
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view(targets.shape)


def batch_of(args: argparse.Namespace, text: Tensor, step: int) -> Rows:
    """Returns [micro-batch, row, seq + 1] tokens from random places in the text, which repeats if it is too short."""
    shape = args.micro_batches, args.micro_batch_size, 1
    starts = torch.randint(len(text), shape, generator=torch.Generator().manual_seed(step))
    return text[(starts + torch.arange(args.seq_len + 1)) % len(text)].tolist()


def competitive_precisions(args: argparse.Namespace, adapter: str, text: Tensor) -> list[str]:
    """Returns those within 2x of the best in a short trial, best first. The others could take minutes a step."""
    if args.precisions:
        return args.precisions
    rows, speeds = [[batch_of(args, text, 0)[0][0][:TRIAL_TOKENS]]], {}
    for precision in PRECISIONS:
        peer = Remote(Peer, args, adapter, precision, False)
        speeds[precision] = max(peer.call("timed", "step", rows)[0] for _ in range(2))
        peer.close()
        print(f"short trial of {PEER} {precision}: {speeds[precision]:,.0f} tokens/s", flush=True)
    least = max(speeds.values()) / (1 if args.short else 2)
    return sorted((precision for precision in speeds if speeds[precision] >= least), key=speeds.get, reverse=True)


def first_results(trainer: Remote, rows: Rows) -> tuple[Tensor, float]:
    """Returns the log-probabilities with and without the adapter, and a step's loss, all from the starting weights."""
    logprobs = [trainer.call("timed", task, rows)[1] for task in ("logprobs", "base_logprobs")]
    return torch.tensor(logprobs), trainer.call("timed", "step", rows)[1]


def require_agreement(name: str, found: tuple[Tensor, float], expected: tuple[Tensor, float]) -> None:
    errors = (found[0] - expected[0]).abs()
    mean_error = errors.mean((1, 2)).max()
    summary = f"log-probabilities off by {mean_error:.4f} on average and {errors.max():.3f} at most"
    print(f"{name}: loss {found[1]:.4f}, {summary}", flush=True)
    if not (abs(found[1] - expected[1]) <= MOST_LOSS_ERROR and mean_error <= MOST_MEAN_LOGPROB_ERROR):
        raise SystemExit(f"{name} disagrees with eager {PEER} in fp32, so it is not timed")


def time_in_turns(
    args: argparse.Namespace, trainers: dict[str, Remote], text: Tensor
) -> dict[str, dict[str, list[float]]]:
    """Prints a table. Returns our speed over each peer's, by task and peer, step by step."""
    speeds = {title: {name: [] for name in trainers} for title in TASKS}
    losses = {}
    for step in range(1, WARM_UP_STEPS + args.steps):  # the check was the first step of the warm-up
        for title, task in TASKS.items():
            for name, trainer in trainers.items():
                speed, result = trainer.call("timed", task, batch_of(args, text, step))
                if step >= WARM_UP_STEPS:
                    speeds[title][name].append(speed)
                if task == "step":
                    losses[name] = result
    titles = "".join(f"{title:>24}" for title in TASKS)
    print(f"{'tokens/s, median (range)':44}{titles}{'peak MiB':>10}{'last loss':>11}")
    for name, trainer in trainers.items():
        cells = "".join(f"{median_and_range(speeds[title][name]):>24}" for title in TASKS)
        print(f"{name:44}{cells}{trainer.call('peak_memory') / MIB:>10,.0f}{losses[name]:>11.4f}", flush=True)
        trainer.close()
    ratios = {}
    for title, by_name in speeds.items():
        ours = by_name.pop(OURS)
        ratios[title] = {peer: list(map(operator.truediv, ours, theirs)) for peer, theirs in by_name.items()}
    return ratios


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the trainers' processes inherit it
    args = parse_arguments()
    print(f"{hardware()}\n{vars(args)}", flush=True)
    text, ratios = tokens_of_the_text(args), {title: {} for title in TASKS}
    rows = batch_of(args, text, 0)
    with tempfile.TemporaryDirectory() as adapter:
        save_adapter(args, adapter)
        reference = Remote(Peer, args, adapter, "float32", False)
        expected = first_results(reference, rows)
        reference.close()
        moved = expected[0].diff(dim=0).abs().mean()
        print(
            f"in fp32 the loss is {expected[1]:.4f}, and the adapter moves a log-probability by {moved:.2f} on average"
        )
        for precision in competitive_precisions(args, adapter, text):
            trainers = {OURS: Remote(Ours, args, adapter)}
            for form in ["eager"] if args.short else ["eager", "compiled"]:
                trainers[f"{PEER} {form} {precision}"] = Remote(Peer, args, adapter, precision, form == "compiled")
            for name, trainer in trainers.items():
                require_agreement(name, first_results(trainer, rows), expected)
            for title, by_peer in time_in_turns(args, trainers, text).items():
                ratios[title] |= by_peer
    for title, by_peer in ratios.items():
        fastest = min(by_peer, key=lambda peer: statistics.median(by_peer[peer]))
        print(f"{title}: {OURS} / {fastest}, step by step: {median_and_range(by_peer[fastest], 2)}")


if __name__ == "__main__":
    main()
