"""Compiled, pipeline-parallel pretraining. The names here are the public interface; see docs/reference/api.md.

Each name is imported when it is first used, so a program that needs no model does not wait for torch. A new public name
goes into both lists below: the imports are for type checkers and editors, and the table is for Python.
"""

import importlib
from typing import TYPE_CHECKING

from megatron_pp.utils.garbage_collection import collector_paused

if TYPE_CHECKING:
    from megatron_pp import lm_trainer as lm_trainer
    from megatron_pp import packed_model as packed_model
    from megatron_pp.config.checkpoint import CheckpointConfig as CheckpointConfig
    from megatron_pp.config.compile import CompileConfig as CompileConfig
    from megatron_pp.config.data import DataConfig as DataConfig
    from megatron_pp.config.data import DataPhase as DataPhase
    from megatron_pp.config.data import DataPlugIn as DataPlugIn
    from megatron_pp.config.kernels import KernelsConfig as KernelsConfig
    from megatron_pp.config.layers import BlockPlugIn as BlockPlugIn
    from megatron_pp.config.layers import MixerPlugIn as MixerPlugIn
    from megatron_pp.config.layers import MLPPlugIn as MLPPlugIn
    from megatron_pp.config.lora import LoRAConfig as LoRAConfig
    from megatron_pp.config.mixers import LatentAttentionConfig as LatentAttentionConfig
    from megatron_pp.config.mixers import LinearAttentionConfig as LinearAttentionConfig
    from megatron_pp.config.model import MegatronPPModelConfig as MegatronPPModelConfig
    from megatron_pp.config.moe import MoEConfig as MoEConfig
    from megatron_pp.config.monitor import MonitorConfig as MonitorConfig
    from megatron_pp.config.mtp import MTPConfig as MTPConfig
    from megatron_pp.config.optim import OptimConfig as OptimConfig
    from megatron_pp.config.optim import OptimizerPlugIn as OptimizerPlugIn
    from megatron_pp.config.optim import SchedulePlugIn as SchedulePlugIn
    from megatron_pp.config.parallel import ParallelConfig as ParallelConfig
    from megatron_pp.config.rope import RopeScalingConfig as RopeScalingConfig
    from megatron_pp.config.trainer import CallbackPlugIn as CallbackPlugIn
    from megatron_pp.config.trainer import LossPlugIn as LossPlugIn
    from megatron_pp.config.trainer import RampStage as RampStage
    from megatron_pp.config.trainer import TrainerConfig as TrainerConfig
    from megatron_pp.data.loader.plug_in_data import DataSource as DataSource
    from megatron_pp.data.tokenize.dpo_pairs import read_preference_pairs as read_preference_pairs
    from megatron_pp.data.tokenize.tokenizer import Tokenizer as Tokenizer
    from megatron_pp.errors import CheckpointError as CheckpointError
    from megatron_pp.errors import ConfigError as ConfigError
    from megatron_pp.errors import DataError as DataError
    from megatron_pp.errors import MegatronPPError as MegatronPPError
    from megatron_pp.errors import TrainingError as TrainingError
    from megatron_pp.errors import TrainingStopped as TrainingStopped
    from megatron_pp.experiment.experiment import Experiment as Experiment
    from megatron_pp.families.family import Family as Family
    from megatron_pp.launch.recipes import load_recipe as load_recipe
    from megatron_pp.lora.modules import MultiLoRAPERFTE as MultiLoRAPERFTE
    from megatron_pp.model.float16_module import Float16Module as Float16Module
    from megatron_pp.model.mixers.attention import Attention as Attention
    from megatron_pp.model.modules.described import DescribedModule as DescribedModule
    from megatron_pp.model.modules.described import ModuleCost as ModuleCost
    from megatron_pp.model.modules.layers import Linear as Linear
    from megatron_pp.model.modules.layers import RMSNorm as RMSNorm
    from megatron_pp.model.modules.mlp import SwiGLU as SwiGLU
    from megatron_pp.model.modules.pack import Pack as Pack
    from megatron_pp.packed_model import PackedModel as PackedModel
    from megatron_pp.packed_model import apply_lora_to_model as apply_lora_to_model
    from megatron_pp.train.callbacks.base import Callback as Callback
    from megatron_pp.train.callbacks.base import Run as Run
    from megatron_pp.train.loop.loss import Loss as Loss

_PUBLIC_MODULES = ("lm_trainer", "packed_model")
_MODULE_OF_NAME = {
    "CheckpointConfig": "megatron_pp.config.checkpoint",
    "CompileConfig": "megatron_pp.config.compile",
    "DataConfig": "megatron_pp.config.data",
    "DataPhase": "megatron_pp.config.data",
    "DataPlugIn": "megatron_pp.config.data",
    "KernelsConfig": "megatron_pp.config.kernels",
    "BlockPlugIn": "megatron_pp.config.layers",
    "MixerPlugIn": "megatron_pp.config.layers",
    "MLPPlugIn": "megatron_pp.config.layers",
    "LoRAConfig": "megatron_pp.config.lora",
    "LatentAttentionConfig": "megatron_pp.config.mixers",
    "LinearAttentionConfig": "megatron_pp.config.mixers",
    "MegatronPPModelConfig": "megatron_pp.config.model",
    "MoEConfig": "megatron_pp.config.moe",
    "MonitorConfig": "megatron_pp.config.monitor",
    "MTPConfig": "megatron_pp.config.mtp",
    "OptimConfig": "megatron_pp.config.optim",
    "OptimizerPlugIn": "megatron_pp.config.optim",
    "SchedulePlugIn": "megatron_pp.config.optim",
    "ParallelConfig": "megatron_pp.config.parallel",
    "RopeScalingConfig": "megatron_pp.config.rope",
    "CallbackPlugIn": "megatron_pp.config.trainer",
    "LossPlugIn": "megatron_pp.config.trainer",
    "RampStage": "megatron_pp.config.trainer",
    "TrainerConfig": "megatron_pp.config.trainer",
    "DataSource": "megatron_pp.data.loader.plug_in_data",
    "read_preference_pairs": "megatron_pp.data.tokenize.dpo_pairs",
    "Tokenizer": "megatron_pp.data.tokenize.tokenizer",
    "CheckpointError": "megatron_pp.errors",
    "ConfigError": "megatron_pp.errors",
    "DataError": "megatron_pp.errors",
    "MegatronPPError": "megatron_pp.errors",
    "TrainingError": "megatron_pp.errors",
    "TrainingStopped": "megatron_pp.errors",
    "Experiment": "megatron_pp.experiment.experiment",
    "Family": "megatron_pp.families.registry",  # so that the built-in families register before a user's does
    "load_recipe": "megatron_pp.launch.recipes",
    "MultiLoRAPERFTE": "megatron_pp.lora.modules",
    "Attention": "megatron_pp.model.mixers.attention",
    "ModuleCost": "megatron_pp.model.modules.described",
    "DescribedModule": "megatron_pp.model.modules.described",
    "Float16Module": "megatron_pp.model.float16_module",
    "Linear": "megatron_pp.model.modules.layers",
    "RMSNorm": "megatron_pp.model.modules.layers",
    "SwiGLU": "megatron_pp.model.modules.mlp",
    "Pack": "megatron_pp.model.modules.pack",
    "PackedModel": "megatron_pp.packed_model",
    "apply_lora_to_model": "megatron_pp.packed_model",
    "Callback": "megatron_pp.train.callbacks.base",
    "Run": "megatron_pp.train.callbacks.base",
    "Loss": "megatron_pp.train.loop.loss",
}

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any misspelled name
    __all__ = sorted([*_PUBLIC_MODULES, *_MODULE_OF_NAME])

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # All that torch makes as it loads stays, and scanning it again and again would add a quarter to the time.
        with collector_paused():
            if name in _PUBLIC_MODULES:
                return importlib.import_module(f"{__name__}.{name}")
            value = getattr(importlib.import_module(_MODULE_OF_NAME[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
