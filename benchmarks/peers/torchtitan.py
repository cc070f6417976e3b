"""Runs torchtitan's own trainer and Llama as a peer. It is written for release 0.3.0, and has never run on a GPU.

It gets compiled blocks, its chunked loss, bf16 matmuls over fp32 weights, no activation checkpointing, and CUDA graphs
on one GPU. Release 0.4.0 needs torch 2.15.
"""

import argparse
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from harness.trainers import BETAS, OPTIM, TimedTrainer, initial_weights
from torch import Tensor
from torch.distributed.tensor import distribute_tensor

from megatron_pp import MegatronPPModelConfig
from peers.transformers import split_for, targets_of

SCHEDULES = {"1f1b": "1F1B", "interleaved": "Interleaved1F1B"}


def model_spec(cfg: MegatronPPModelConfig, seq_len: int) -> Any:
    """Returns torchtitan's smallest Llama, at our sizes."""
    from torchtitan.models import llama3
    from torchtitan.models.common import ComplexRoPE

    sizes, spec = cfg.sizes, llama3.model_registry("debugmodel")
    layers = llama3._build_llama3_layers(
        n_layers=cfg.num_layers,
        dim=sizes.hidden,
        n_heads=sizes.heads,
        n_kv_heads=sizes.groups,
        hidden_dim=sizes.ffn,
        rope=ComplexRoPE.Config(dim=sizes.head_dim, max_seq_len=seq_len, theta=cfg.rope_theta),
        attn_backend="flex",
    )
    spec.model = replace(
        spec.model,
        dim=sizes.hidden,
        vocab_size=sizes.vocab,
        tok_embeddings=replace(spec.model.tok_embeddings, num_embeddings=sizes.vocab, embedding_dim=sizes.hidden),
        norm=replace(spec.model.norm, normalized_shape=sizes.hidden),
        lm_head=replace(spec.model.lm_head, in_features=sizes.hidden, out_features=sizes.vocab),
        layers=layers,
    )
    return spec


def trainer_config(args: argparse.Namespace, cfg: MegatronPPModelConfig, schedule: str, folder: str) -> Any:
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.metrics import MetricsProcessor
    from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
    from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
    from torchtitan.trainer import Trainer

    pp, rows = dist.get_world_size(), args.micro_batches * args.micro_batch_size
    stages = [[f"layers.{layer}" for layer in layers] for layers in split_for(args, cfg, schedule)]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "lm_head"]
    nothing = SimpleNamespace(build=lambda **_: None)  # the batches are handed to each step
    return Trainer.Config(
        model_spec=model_spec(cfg, args.seq_len),
        hf_assets_path=folder,
        dump_folder=folder,
        tokenizer=nothing,
        dataloader=nothing,
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=cfg.sizes.vocab)),
        optimizer=default_adamw(OPTIM.lr, betas=BETAS, eps=OPTIM.adam_eps, weight_decay=OPTIM.weight_decay),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, decay_ratio=0.0),
        training=TrainingConfig(
            local_batch_size=rows if pp > 1 else args.micro_batch_size,
            global_batch_size=rows,
            seq_len=args.seq_len,
            max_norm=OPTIM.clip_grad,
            disable_cuda_graphs=pp > 1,  # it has none for pipelines
        ),
        parallelism=ParallelismConfig(
            pipeline_parallel_degree=pp,
            pipeline_parallel_schedule=SCHEDULES[schedule],
            pipeline_parallel_microbatch_size=args.micro_batch_size,
            module_fqns_per_model_part=stages,
        ),
        activation_checkpoint=None,
        compile=CompileConfig(enable=True),
        metrics=MetricsProcessor.Config(log_freq=1),
    )


class Torchtitan(TimedTrainer):
    def __init__(self, args: argparse.Namespace, cfg: MegatronPPModelConfig, schedule: str) -> None:
        super().__init__(args)
        torch.autograd.set_multithreading_enabled(False)  # as it does when it starts the process group itself
        self.folder = tempfile.TemporaryDirectory()
        config = trainer_config(args, cfg, schedule, self.folder.name)
        self.trainer = config.build()
        weights = config.model_spec.state_dict_adapter(config.model_spec.model, None).from_hf(initial_weights(cfg))
        for part in self.trainer.model_parts:
            own = {
                name: distribute_tensor(weights[name], like.device_mesh, like.placements)
                for name, like in part.state_dict().items()
            }
            part.load_state_dict(own)
        self.parameters = [parameter for part in self.trainer.model_parts for parameter in part.parameters()]
        self.trainer.metrics_processor.log = self._note_loss

    def _note_loss(self, _step: int, loss: float, *_: Any, **__: Any) -> None:
        self.loss = loss

    def train(self, batches: list[Tensor]) -> float | None:
        positions = torch.arange(self.args.seq_len).repeat(self.args.micro_batch_size, 1)
        self.trainer.step += 1
        self.trainer.train_step(({"input": ids, "positions": positions}, targets_of(ids)) for ids in batches)
        return self.loss if dist.get_rank() == dist.get_world_size() - 1 else None
