"""Compiled, pipeline-parallel pretraining. The names here are the public interface; see docs/reference/api.md."""

from megatron_pp.collector import collector_paused

# All that torch makes as it loads stays, and scanning it again and again would add a quarter to the time.
with collector_paused():
    from megatron_pp import lm_trainer, packed_model
    from megatron_pp.config.checkpoint import CheckpointConfig
    from megatron_pp.config.compile import CompileConfig
    from megatron_pp.config.data import DataConfig
    from megatron_pp.config.kernels import KernelsConfig
    from megatron_pp.config.lora import LoRAConfig
    from megatron_pp.config.model import MegatronPPModelConfig, RopeScalingConfig
    from megatron_pp.config.moe import MoEConfig
    from megatron_pp.config.monitor import MonitorConfig
    from megatron_pp.config.optim import OptimConfig
    from megatron_pp.config.parallel import ParallelConfig
    from megatron_pp.config.trainer import TrainerConfig
    from megatron_pp.errors import (
        CheckpointError,
        ConfigError,
        DataError,
        MegatronPPError,
        TrainingError,
        TrainingStopped,
    )
    from megatron_pp.experiment.experiment import Experiment
    from megatron_pp.launch.recipes import load_recipe
    from megatron_pp.lora.modules import MultiLoRAPERFTE
    from megatron_pp.model.float16_module import Float16Module
    from megatron_pp.packed_model import PackedModel, apply_lora_to_model
    from megatron_pp.train.callbacks import Callback, Run

__all__ = [
    "Callback",
    "CheckpointConfig",
    "CheckpointError",
    "CompileConfig",
    "ConfigError",
    "DataConfig",
    "DataError",
    "Experiment",
    "Float16Module",
    "KernelsConfig",
    "LoRAConfig",
    "MegatronPPError",
    "MegatronPPModelConfig",
    "MoEConfig",
    "MonitorConfig",
    "MultiLoRAPERFTE",
    "OptimConfig",
    "PackedModel",
    "ParallelConfig",
    "RopeScalingConfig",
    "Run",
    "TrainerConfig",
    "TrainingError",
    "TrainingStopped",
    "apply_lora_to_model",
    "lm_trainer",
    "load_recipe",
    "packed_model",
]
