"""Builds the tests' tiny models, batches and runs."""

import contextlib
import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_pp import (
    DataConfig,
    Experiment,
    MegatronPPError,
    MegatronPPModelConfig,
    MoEConfig,
    MonitorConfig,
    OptimConfig,
    PackedModel,
    TrainerConfig,
    lm_trainer,
)
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.outline import Outline
from megatron_pp.utils.seeds import derive_seed
from tests.isolation import CHECKOUT

ROOT = CHECKOUT
VOCAB = 64
OPTIM = OptimConfig(lr=3e-3)
PP2 = "model_cfg.parallel.pp=2"
INTERLEAVED = "model_cfg.parallel.schedule=interleaved"
BF16 = "model_cfg.params_dtype=bfloat16"


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not list(path.parent.glob(f"{name}*")):
        pytest.skip(f"{name} is not beside the checkout")
    return path


def tiny_model(**changes):
    # Wide initial weights make attention and clipping matter, so that a wrong gradient shows.
    cfg = MegatronPPModelConfig(
        num_layers=4,
        hidden_size=32,
        ffn_hidden_size=48,
        num_attention_heads=4,
        num_query_groups=2,
        vocab_size=VOCAB,
        init_std=0.1,
        params_dtype="float32",
        compile=None,
    )
    return replace(cfg, **changes)


def tiny_experiment(dataset, output_dir, *overrides):
    """Returns a run of ten steps of four micro-batches. Python's time for each micro-batch is most of its cost."""
    exp = Experiment(
        model_cfg=tiny_model(),
        data_cfg=DataConfig(paths=[str(dataset)], seq_len=16, val_fraction=0.04),
        optim_cfg=replace(OPTIM, warmup_iters=2),
        trainer_cfg=TrainerConfig(
            train_iters=10,
            global_batch_size=8,
            micro_batch_size=2,
            eval_interval=5,
            eval_iters=1,
            heartbeat_timeout=None,
            output_dir=str(output_dir),
        ),
        monitor_cfg=MonitorConfig(tensorboard=False),
    )
    return apply_overrides(exp, overrides)


def train(exp):
    lm_trainer.train(exp)


def run(exp, ranks=None, world_size=1):
    """Trains, and returns the lines of metrics.jsonl."""
    if world_size == 1:
        train(exp)
    else:
        ranks.run(world_size, train, exp)
    return read_metrics(exp.trainer_cfg.output_dir)


@contextlib.contextmanager
def recording_batches(as_kept=lambda batches: [batches]):
    """Gives a list, which each `forward_backward` extends by `as_kept(its micro-batches)`."""
    kept, real = [], PackedModel.forward_backward

    def recording(model, batches):
        kept.extend(as_kept(batches))
        return real(model, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PackedModel, "forward_backward", recording)
        yield kept


def error_of(function, *args):
    """Returns the message of the error that the call must raise. It can be run on ranks."""
    with pytest.raises(MegatronPPError) as caught:
        function(*args)
    return str(caught.value)


def read_metrics(output_dir):
    return [json.loads(line) for line in Path(output_dir, "metrics.jsonl").read_text().splitlines()]


def curve(metrics):
    """Returns the metrics that must not depend on the clock."""
    return [
        {key: line.get(key) for key in ("step", "loss", "grad_norm", "lr", "tokens", "val_loss")} for line in metrics
    ]


def assert_same_curve(found, expected):
    """Asserts that two runs agree within the tolerances that are promised between layouts."""
    assert [(line["step"], line["tokens"], line["lr"]) for line in found] == [
        (line["step"], line["tokens"], line["lr"]) for line in expected
    ]
    for key, tolerance in (("loss", 1e-4), ("val_loss", 1e-4), ("grad_norm", 1e-3)):
        assert [line.get(key, 0) for line in found] == pytest.approx(
            [line.get(key, 0) for line in expected], rel=tolerance
        )


def megatron_indexed_dataset():
    """Imports megatron-core's module late and quietly. It takes seconds, and warns of missing CUDA libraries."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.datasets import indexed_dataset
    return indexed_dataset


def write_dataset(prefix, documents, dtype=np.uint16):
    """Writes an indexed dataset with megatron-core's own writer."""
    builder = megatron_indexed_dataset().IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        builder.add_document(np.asarray(document), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return prefix


def random_batch(seed, rows=2, length=16, documents=3):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.zeros(rows, length, dtype=torch.int64)
    for row in starts:
        row[1 + torch.randperm(length - 1, generator=generator)[: documents - 1]] = 1
    return {"input_ids": torch.randint(VOCAB, (rows, length), generator=generator), "document_ids": starts.cumsum(1)}


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def under_their_names(tensors, cfg):
    return Outline(cfg).under_stored_names(tensors)


def gradients_of(model):
    main_grads = model._data_parallel.main_grads
    return {name: main_grads[p].total.clone() for name, p in model.named_parameters() if p.requires_grad}


def logits_of(cfg, batch, **options):
    return PackedModel(cfg, **options).forward([batch])[0]


def command(*arguments, processes=1, cwd=None, **environment):
    """Runs Python, under torchrun if there are several processes."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] if processes > 1 else []
    return subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )


def tiny_moe(lora=None, **moe):
    settings = {"num_experts": 4, "top_k": 2, "ffn_hidden_size": 20} | moe  # 20: not a multiple of 8
    return tiny_model(num_layers=2, moe=MoEConfig(**settings), lora=lora)


@torch.no_grad()
def wake_adapters(model):
    """Makes each LoRA B random, since zeros would hide most faults. It needs fp32, which has no master weights."""
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B.weight"):
            parameter.normal_(0, 0.1, generator=torch.Generator().manual_seed(derive_seed(name)))
    return model
