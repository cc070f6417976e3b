"""Runs `megatron-pp import`, which works out the architecture of a Megatron-LM checkpoint and converts it."""

import argparse
import logging
import shlex
from dataclasses import asdict, replace
from typing import Any

import torch
import yaml

from megatron_pp.checkpoint.assets import Assets
from megatron_pp.checkpoint.manifest import architecture_differences
from megatron_pp.checkpoint.megatron.architecture import settings_of_arguments
from megatron_pp.checkpoint.megatron.arguments import SavedArguments
from megatron_pp.checkpoint.megatron.conversion import Conversion
from megatron_pp.checkpoint.megatron.description import require_arguments, require_keys, require_megatrons_function
from megatron_pp.checkpoint.megatron.folder import MegatronFolder
from megatron_pp.checkpoint.megatron.weight_map import EMBEDDING
from megatron_pp.checkpoint.streamed_save import free_output
from megatron_pp.config.model import ARCHITECTURE_KEYS, LAYER_PLUG_INS, MegatronPPModelConfig
from megatron_pp.config.moe import MOE_TRAINING_KEYS
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.overrides.short_keys import full_key, require_override
from megatron_pp.config.rope import RopeScalingConfig
from megatron_pp.config.schema.dtypes import DTypeName
from megatron_pp.config.schema.keys import checked, flatten
from megatron_pp.data.tokenize.encoding import usual_stop_ids
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.model import resolve_model
from megatron_pp.families.registry import settings_of
from megatron_pp.launch.recipes import load_plug_ins, load_recipe
from megatron_pp.storage.hub import find_file, read_json

logger = logging.getLogger(__name__)

_MODEL_KEYS = [key for key in (*ARCHITECTURE_KEYS, "family") if key != "lora"]


def run(args: argparse.Namespace) -> None:
    output = free_output(args.output)
    load_plug_ins(args.plugins)
    folder = MegatronFolder(args.source)
    saved = SavedArguments(folder.common, dict(args.arg))
    cfg = _fitted_to_embedding(_model_cfg(args, folder, saved), folder)
    assets = _assets(args, cfg)
    conversion = Conversion(folder, cfg, saved.values, args.weights_only)
    if not args.tokenizer:
        logger.warning("the checkpoint will carry no tokenizer; pass --tokenizer to attach one")
    conversion.save(output, assets)
    what = "weights and Adam's state" if conversion.has_moments else "weights"
    logger.info("imported the %s of %s into %s", what, folder.path, args.output)
    if training := saved.of_training():
        logger.info("how training goes on is up to your recipe; Megatron had %s", ", ".join(training))
    print("A recipe that starts from it needs this model:", shlex.join(_as_overrides(cfg)), sep="\n")


def _model_cfg(args: argparse.Namespace, folder: MegatronFolder, saved: SavedArguments) -> MegatronPPModelConfig:
    """Returns the architecture of the imported model.

    Megatron's saved arguments come first. `--config` or `--recipe` replaces them, and the overrides replace both.
    """
    for override in args.overrides:
        require_override(override)
    overridden = {full_key(Experiment, override) for override in args.overrides}
    for key in overridden:
        if key.removeprefix("model_cfg.").partition(".")[0] not in _MODEL_KEYS:
            raise ConfigError(
                f"{key} does not describe the imported model", advice="set it in the run that starts from it"
            )
    has_config_or_recipe = bool(args.config or args.model_recipe)
    saved_settings = settings_of_arguments(saved.values) if saved.describes_a_model else {}
    factor = saved.values.rope_scaling_factor
    usual = RopeScalingConfig().factor
    has_chosen_factor = has_config_or_recipe or "model_cfg.rope_scaling.factor" in overridden
    if saved.values.use_rope_scaling and factor != usual and not has_chosen_factor:
        raise ConfigError(
            f"Megatron's rope_scaling_factor={factor} is in doubt, since pretrain_gpt.py scales by {usual} whatever "
            "that says",
            advice="set model_cfg.rope_scaling.factor to the one that the model was trained with",
        )
    settings = saved_settings | _given_settings(args)
    cfg = resolve_model(apply_overrides(Experiment(model_cfg=_as_config(settings)), args.overrides).model_cfg)
    if not saved_settings and not has_config_or_recipe:
        require_keys(folder.path, cfg, _keys_set_by(args.overrides))
    require_arguments(folder.path, saved, cfg, is_fully_described=has_config_or_recipe)
    if not saved_settings:
        require_megatrons_function(saved, cfg)
    if saved_settings and (
        differences := architecture_differences(_as_config(saved_settings).resolved(), cfg, ["vocab_size"])
    ):
        logger.warning("your settings replace those of %s: %s", folder.path, ", ".join(differences))
    return cfg


def _keys_set_by(overrides: list[str]) -> set[str]:
    """Returns the keys that `overrides` set. A mapping, as in `moe={top_k: 4}`, sets only the keys in it."""
    keys: set[str] = set()
    for override in overrides:
        key = full_key(Experiment, override)
        text = override.partition("=")[2].strip()
        keys |= flatten({key: yaml.safe_load(text)}).keys() if text.startswith("{") else {key}
    return keys


def _as_config(settings: dict[str, Any]) -> MegatronPPModelConfig:
    return checked(MegatronPPModelConfig, settings, "model_cfg")


def _given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the model's settings from `--recipe` or `--config`, or none if neither is given."""
    if args.model_recipe:
        cfg = asdict(resolve_model(replace(load_recipe(args.model_recipe).model_cfg, lora=None)))
        return {key: cfg[key] for key in _MODEL_KEYS}
    if not args.config:
        return {}
    if (path := find_file(args.config, "config.json", "--config")) is None:
        raise ConfigError(
            f"--config {args.config} has no config.json", advice="name a Hugging Face model, or its folder"
        )
    try:
        return {"family": None} | settings_of(read_json(path))
    except ConfigError as error:
        raise ConfigError(f"config.json of --config {args.config}: {error.problem}", advice=error.advice) from None


def _fitted_to_embedding(cfg: MegatronPPModelConfig, folder: MegatronFolder) -> MegatronPPModelConfig:
    """Returns `cfg` with the vocabulary size and the dtype of the saved embedding.

    Megatron's softmax includes the rows that pad its vocabulary, so they are kept unless the user names a size.
    """
    if not folder.shapes.get(EMBEDDING):
        raise CheckpointError(
            f"{folder.path} has no {EMBEDDING}", advice="only megatron-core's GPT model can be imported"
        )
    rows = folder.shapes[EMBEDDING][0]
    if cfg.vocab_size and cfg.vocab_size < rows:
        logger.info("the embedding has %d rows; those from vocab_size=%d on are left out", rows, cfg.vocab_size)
    dtype: DTypeName = "bfloat16" if folder.dtype(EMBEDDING) == torch.bfloat16 else "float32"
    return replace(cfg, vocab_size=cfg.vocab_size or rows, params_dtype=dtype)


def _assets(args: argparse.Namespace, cfg: MegatronPPModelConfig) -> Assets:
    """Returns the Hugging Face config and the tokenizer for the new checkpoint to carry."""
    assets = Assets.of_config(args.config) if args.config else Assets()
    if not args.tokenizer:
        return assets
    tokenizer = load_tokenizer(args.tokenizer, "--tokenizer")
    if tokenizer.vocab_size > cfg.sizes.vocab:
        raise ConfigError(
            f"the {tokenizer.vocab_size} tokens of --tokenizer {args.tokenizer} do not fit the embedding's "
            f"{cfg.sizes.vocab} rows",
            advice="name the tokenizer that Megatron trained with",
        )
    return assets.trained_with(tokenizer, usual_stop_ids(tokenizer))


def _as_overrides(cfg: MegatronPPModelConfig) -> list[str]:
    """Returns the overrides that give any recipe the architecture of `cfg`."""
    values = flatten({key: value for key, value in asdict(cfg).items() if key in _MODEL_KEYS})
    training_keys = {"value_head", "mtp.loss_coeff", *LAYER_PLUG_INS}
    training_keys |= {f"moe.{key}" for key in MOE_TRAINING_KEYS}
    texts = {key: f"[{','.join(value)}]" if isinstance(value, list) else value for key, value in values.items()}
    return [f"model_cfg.{key}={text}" for key, text in texts.items() if key not in training_keys]
