"""Runs transformers' layers as a peer under DeepSpeed's 1F1B pipeline engine. It has run with 0.20.3 on CPUs."""

import argparse
import contextlib
import io
import logging
import os

import torch
import torch.distributed as dist
from harness.trainers import OPTIM, PeerSetting, TimedTrainer, fused_adamw, transformers_model
from torch import Tensor

from megatron_pp import MegatronPPModelConfig
from peers.transformers import Stage, mean_loss, split_for, targets_of


class DeepSpeed(TimedTrainer):
    def __init__(self, args: argparse.Namespace, cfg: MegatronPPModelConfig, setting: PeerSetting) -> None:
        super().__init__(args)
        os.environ["DS_ACCELERATOR"] = self.device.type
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its whole layout
            self.engine = self._build_engine(cfg, setting)

    def _build_engine(self, cfg: MegatronPPModelConfig, setting: PeerSetting) -> torch.nn.Module:
        import deepspeed

        deepspeed.utils.logger.setLevel(logging.ERROR)
        deepspeed.init_distributed(dist.get_backend())
        model, split = transformers_model(cfg, setting).train(), split_for(self.args, cfg, "1f1b")
        # One "layer" a stage: its own split goes by parameters, and would count the embedding as work.
        stages = [
            Stage(model, split, number, setting) if number == dist.get_rank() else torch.nn.Identity()
            for number in range(len(split))
        ]
        loss = torch.compile(mean_loss) if setting.compiled else mean_loss
        module = deepspeed.PipelineModule(stages, len(stages), loss_fn=loss, partition_method="uniform")
        self.parameters = list(module.parameters())
        config = {
            "train_micro_batch_size_per_gpu": self.args.micro_batch_size,
            "gradient_accumulation_steps": self.args.micro_batches,
            "gradient_clipping": OPTIM.clip_grad,
            "bf16": {"enabled": setting.precision == "bfloat16"},
        }
        return deepspeed.initialize(model=module, optimizer=fused_adamw(self.parameters), config=config)[0]

    def train(self, batches: list[Tensor]) -> float:
        return self.engine.train_batch(iter([(ids, targets_of(ids)) for ids in batches])).item()
