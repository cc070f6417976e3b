"""Compiled, pipeline-parallel pretraining. The names here are the public interface; see docs/reference/api.md."""

from megatron_pp.collector import collector_paused

# All that torch makes as it loads stays, and scanning it again and again would add a quarter to the time.
with collector_paused():
    from megatron_pp import lm_trainer, packed_model
    from megatron_pp.config.checkpoint import CheckpointConfig
    from megatron_pp.config.compile import CompileConfig
    from megatron_pp.config.data import DataConfig, DataPhase, DataPlugIn
    from megatron_pp.config.kernels import KernelsConfig
    from megatron_pp.config.layers import BlockPlugIn, MixerPlugIn, MLPPlugIn
    from megatron_pp.config.lora import LoRAConfig
    from megatron_pp.config.mixers import LatentAttentionConfig, LinearAttentionConfig
    from megatron_pp.config.model import MegatronPPModelConfig
    from megatron_pp.config.moe import MoEConfig
    from megatron_pp.config.monitor import MonitorConfig
    from megatron_pp.config.mtp import MTPConfig
    from megatron_pp.config.optim import OptimConfig, OptimizerPlugIn, SchedulePlugIn
    from megatron_pp.config.parallel import ParallelConfig
    from megatron_pp.config.rope import RopeScalingConfig
    from megatron_pp.config.trainer import CallbackPlugIn, LossPlugIn, RampStage, TrainerConfig
    from megatron_pp.data.plug_in_data import DataSource
    from megatron_pp.data.preference_pairs import read_preference_pairs
    from megatron_pp.data.tokenizer import Tokenizer
    from megatron_pp.errors import (
        CheckpointError,
        ConfigError,
        DataError,
        MegatronPPError,
        TrainingError,
        TrainingStopped,
    )
    from megatron_pp.experiment.experiment import Experiment
    from megatron_pp.families.family import Family
    from megatron_pp.launch.recipes import load_recipe
    from megatron_pp.lora.modules import MultiLoRAPERFTE
    from megatron_pp.model.attention import Attention
    from megatron_pp.model.costs import ModuleCost
    from megatron_pp.model.described import DescribedModule
    from megatron_pp.model.float16_module import Float16Module
    from megatron_pp.model.layers import Linear, RMSNorm
    from megatron_pp.model.mlp import SwiGLU
    from megatron_pp.model.pack import Pack
    from megatron_pp.packed_model import PackedModel, apply_lora_to_model
    from megatron_pp.train.callbacks import Callback, Run
    from megatron_pp.train.loss import Loss

__all__ = [
    "Attention",
    "BlockPlugIn",
    "Callback",
    "CallbackPlugIn",
    "CheckpointConfig",
    "CheckpointError",
    "CompileConfig",
    "ConfigError",
    "DataConfig",
    "DataError",
    "DataPhase",
    "DataPlugIn",
    "DataSource",
    "DescribedModule",
    "Experiment",
    "Family",
    "Float16Module",
    "KernelsConfig",
    "LatentAttentionConfig",
    "Linear",
    "LinearAttentionConfig",
    "LoRAConfig",
    "Loss",
    "LossPlugIn",
    "MLPPlugIn",
    "MTPConfig",
    "MegatronPPError",
    "MegatronPPModelConfig",
    "MixerPlugIn",
    "MoEConfig",
    "ModuleCost",
    "MonitorConfig",
    "MultiLoRAPERFTE",
    "OptimConfig",
    "OptimizerPlugIn",
    "Pack",
    "PackedModel",
    "ParallelConfig",
    "RMSNorm",
    "RampStage",
    "RopeScalingConfig",
    "Run",
    "SchedulePlugIn",
    "SwiGLU",
    "Tokenizer",
    "TrainerConfig",
    "TrainingError",
    "TrainingStopped",
    "apply_lora_to_model",
    "lm_trainer",
    "load_recipe",
    "packed_model",
    "read_preference_pairs",
]
