"""Defines the trainers that benchmarks compare, megatron_pp and transformers, on the same weights and batches.

Trainers take one optimizer step each in rotation, so that a busy machine slows them alike. transformers gets
whole-sequence documents (its fastest attention), fused AdamW, and our allocator settings.
"""

import argparse
import dataclasses
import statistics
import time
from typing import Any

import torch

from harness.common import MIB, Remote, median_and_range, parse_sizes
from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel
from megatron_pp.checkpoint.huggingface.exported_tensors import exported_tensors
from megatron_pp.device.accelerator import peak_memory_bytes, select_device, synchronize
from megatron_pp.distributed.process import current_place
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.families.registry import config_for
from megatron_pp.model.initialize import initialize
from megatron_pp.outline import Outline
from megatron_pp.parallel.partition.pipeline_stages import Workload

SEED = 1
OPTIM = OptimConfig(lr=1e-4, weight_decay=0.0)  # at 1e-3 the loss spikes, and precisions part ways within three steps
BETAS = (OPTIM.adam_beta1, OPTIM.adam_beta2)
PRECISIONS = ("float32", "autocast", "bfloat16")
WARM_UP_STEPS = 2


def parse_arguments(
    description: str | None, defaults: dict[str, int], large: dict[str, int] | None = None
) -> argparse.Namespace:
    """Parses the model's sizes. `--large` doubles the width and the length, and also applies `large`."""
    small = {"layers": 4, "width": 256, "seq-len": 512, "threads": 1, "steps": 9} | defaults
    return parse_sizes(description, small, {"width": 512, "seq-len": 1024} | (large or {}))


def model_config(args: argparse.Namespace, **more: Any) -> MegatronPPModelConfig:
    sizes = {"num_layers": args.layers, "hidden_size": args.width, "vocab_size": args.vocab}
    return MegatronPPModelConfig(**sizes, num_attention_heads=args.width // 64, **more).resolved()


def workload(args: argparse.Namespace) -> Workload:
    return Workload(args.seq_len, args.micro_batches, args.micro_batch_size)


class TimedTrainer:
    """The base class of each training stack that is timed, ours or a peer's."""

    parameters: list[torch.nn.Parameter]

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.device = args, select_device(current_place().local_rank)
        tune_process(self.device, args.threads)

    def train(self, batches: list[torch.Tensor]) -> float | None:
        """Takes one optimizer step, and returns the loss on at least one rank."""
        raise NotImplementedError

    def step(self, number: int) -> tuple[float, float | None]:
        """Times one step, and returns its tokens per second and its loss."""
        shape = (self.args.micro_batches, self.args.micro_batch_size, self.args.seq_len)
        # Skewed ids, so that there is something to learn and the losses can be compared.
        ids = (torch.rand(shape, generator=torch.Generator().manual_seed(number)) ** 4 * self.args.vocab).long()
        started = time.perf_counter()
        loss = self.train(list(ids))
        synchronize(self.device)
        return ids.numel() / (time.perf_counter() - started), loss

    def footprint(self) -> tuple[int, int]:
        """Returns the peak memory and the number of trained parameters."""
        return peak_memory_bytes(self.device), sum(p.numel() for p in self.parameters if p.requires_grad)

    def shares(self) -> dict[str, float]:
        """Returns each part's share of a step's time, if the trainer knows."""
        return {}


class Ours(TimedTrainer):
    def __init__(self, args: argparse.Namespace, cfg: MegatronPPModelConfig) -> None:
        super().__init__(args)
        self.model = PackedModel(cfg, OPTIM, seed=SEED, workload=workload(args))
        # Only to count them: `named_parameters` would gather sharded weights.
        self.parameters = list(self.model._model.parameters.values())

    def train(self, batches: list[torch.Tensor]) -> float:
        mesh = self.model.mesh
        loss = self.model.forward_backward(batches[mesh.dp_rank :: mesh.dp]).loss
        self.model.optimizer_step()
        return loss


@dataclasses.dataclass
class PeerSetting:
    precision: str
    compiled: bool = False
    experts: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, ["compiled" if self.compiled else "eager", self.precision, self.experts]))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights and the hidden states."""
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.precision == "autocast")


def initial_weights(cfg: MegatronPPModelConfig) -> dict[str, torch.Tensor]:
    """Returns the weights that we start from, in fp32 and under Hugging Face's names."""
    outline = Outline(cfg)
    initialize(model := outline.stage(), cfg, SEED)
    ours = model.state_dict()
    return {
        each.name: each.join([part.of(ours[each.source]).clone() for part in each.parts])
        for each in exported_tensors(outline, torch.float32)
    }


def transformers_model(cfg: MegatronPPModelConfig, setting: PeerSetting) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**config_for(cfg), use_cache=False)
    return getattr(transformers, config.architectures[0]).from_pretrained(
        None,
        config=config,
        state_dict=initial_weights(cfg),
        dtype=setting.dtype,
        attn_implementation=None,  # SDPA, but for gpt-oss, whose sinks it cannot take
        experts_implementation=setting.experts,
    )


def fused_adamw(parameters: list[torch.nn.Parameter]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, OPTIM.lr, BETAS, OPTIM.adam_eps, OPTIM.weight_decay, fused=True)


class Transformers(TimedTrainer):
    def __init__(self, args: argparse.Namespace, cfg: MegatronPPModelConfig, setting: PeerSetting) -> None:
        super().__init__(args)
        model = transformers_model(cfg, setting)
        if cfg.lora:
            import peft

            targets = ["gate_proj", "up_proj", "down_proj"]
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=cfg.lora.rank, lora_alpha=cfg.lora.alpha, target_modules=targets)
            )
        model = model.to(self.device).train()
        self.forward = torch.compile(model) if setting.compiled else model
        self.autocast = setting.autocast(self.device)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = fused_adamw(self.parameters)

    def train(self, batches: list[torch.Tensor]) -> float:
        total = torch.zeros((), device=self.device)
        for batch in batches:
            ids = batch.to(self.device)
            with self.autocast:
                loss = self.forward(input_ids=ids, labels=ids).loss / len(batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.parameters, OPTIM.clip_grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()


class Trials:
    def speed(self, args: argparse.Namespace, cfg: MegatronPPModelConfig, setting: PeerSetting) -> float:
        peer = Transformers(args, cfg, setting)
        return max(peer.step(0)[0] for _ in range(3))  # one batch, as a CPU builds bf16 kernels for each new shape


def competitive(args: argparse.Namespace, cfg: MegatronPPModelConfig, settings: list[PeerSetting]) -> list[PeerSetting]:
    """Returns the settings within 2x of the best in a short trial, or only the best under `--short`.

    The others could take minutes a step.
    """
    short = argparse.Namespace(
        **vars(args) | {"micro_batches": 1, "micro_batch_size": 1, "seq_len": min(args.seq_len, 128)}
    )
    speeds, trials, margin = [], Remote(Trials), 1 if args.short else 2
    for setting in settings:
        speeds.append(trials.call("speed", short, cfg, setting))
        print(f"short trial of transformers {setting}: {speeds[-1]:,.0f} tokens/s", flush=True)
    trials.close()
    return [setting for setting, speed in zip(settings, speeds, strict=True) if margin * speed >= max(speeds)]


def competitive_precisions(args: argparse.Namespace, cfg: MegatronPPModelConfig) -> list[str]:
    settings = [PeerSetting(precision) for precision in PRECISIONS]
    return [setting.precision for setting in competitive(args, cfg, settings)]


def time_in_turns(trainers: dict[str, Remote], steps: int) -> dict[str, list[float]]:
    """Prints a table, and returns each trainer's tokens a second, step by step."""
    rounds = [
        {name: each.call("step", step) for name, each in trainers.items()} for step in range(WARM_UP_STEPS + steps)
    ]
    speeds = {name: [results[name][0] for results in rounds[WARM_UP_STEPS:]] for name in trainers}
    print(f"{'':40}{'tokens/s, median (range)':>28}{'peak MiB':>10}{'trained':>13}{'last loss':>11}")
    for name, each in trainers.items():
        memory, trained = each.call("footprint")
        speed, loss = median_and_range(speeds[name]), rounds[-1][name][1]
        shares = ", ".join(f"{part} {share:.0%}" for part, share in each.call("shares").items())
        last = f"  {shares}" if loss is None else f"{loss:>11.4f}"
        print(f"{name:40}{speed:>28}{memory / MIB:>10,.0f}{trained:>13,}{last}")
        each.close()
    return speeds


def print_ratio(speeds: dict[str, list[float]], ours: str, peers: str) -> None:
    """Prints our speed over that of the fastest trainer whose name starts with `peers`."""
    peer = max((name for name in speeds if name.startswith(peers)), key=lambda name: statistics.median(speeds[name]))
    ratios = [mine / theirs for mine, theirs in zip(speeds[ours], speeds[peer], strict=True)]
    print(f"{ours} / {peer}, step by step: {median_and_range(ratios, 2)}")
