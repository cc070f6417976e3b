"""Completes a model's config from its family and from the files that it names, and checks it against its modules."""

import logging
from dataclasses import asdict, replace
from typing import Any

from megatron_pp.config.lora import LORA_STRUCTURE_KEYS, LoRAConfig
from megatron_pp.config.model import ARCHITECTURE_KEYS, LAYER_PLUG_INS, MegatronPPModelConfig
from megatron_pp.config.moe import MOE_TRAINING_KEYS
from megatron_pp.config.plugins import require_plug_ins
from megatron_pp.config.schema import checked
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.outside_modules import require_sound_modules
from megatron_pp.families.registry import (
    architecture_of,
    family_named,
    family_of,
    read_config,
    settings_of,
    with_family_defaults,
)
from megatron_pp.lora.peft_files import AdapterFiles
from megatron_pp.model.splits import require_splits
from megatron_pp.outline import Outline

logger = logging.getLogger(__name__)


def resolve_model(asked: MegatronPPModelConfig, saved: MegatronPPModelConfig | None = None) -> MegatronPPModelConfig:
    """A checked copy with everything filled in, except perhaps the vocabulary size. Raises ConfigError.

    What `pretrained` and `lora.adapter` set is taken from `saved` if that names the same, so their files may be gone.
    """
    cfg = checked(MegatronPPModelConfig, asked, "model_cfg")
    require_plug_ins(cfg, "model_cfg")
    if cfg.pretrained is not None:
        cfg = _with_architecture_of(cfg, cfg.pretrained, saved)
    elif cfg.family is not None:
        cfg = with_family_defaults(cfg, family_named(cfg.family))
    cfg = cfg.resolved()
    if mismatch := family_of(cfg).mismatch(cfg):
        raise ConfigError(f"model_cfg.family={cfg.family} {mismatch}; change that, or unset family")
    if cfg.lora and cfg.lora.adapter:
        _take_from_adapter(cfg, cfg.lora, saved)
    outline = outline_of(cfg)
    require_sound_modules(outline)
    require_splits(outline.distinct_layers, cfg.parallel)
    return cfg


def outline_of(cfg: MegatronPPModelConfig) -> Outline:
    """The layers do not depend on the vocabulary, which the data may not have told yet."""
    return Outline(replace(cfg, vocab_size=cfg.vocab_size or 1))


def _with_architecture_of(
    asked: MegatronPPModelConfig, pretrained: str, saved: MegatronPPModelConfig | None
) -> MegatronPPModelConfig:
    is_saved = saved is not None and saved.pretrained == pretrained
    config = {} if is_saved else read_config(pretrained)
    try:
        settings = _saved_settings(asked, saved) if saved and is_saved else settings_of(config)
        if settings["moe"]:
            settings["moe"] = {key: value for key, value in settings["moe"].items() if key not in MOE_TRAINING_KEYS}
        if settings["moe"] and asked.moe:
            settings["moe"] |= {key: getattr(asked.moe, key) for key in MOE_TRAINING_KEYS}
        cfg = checked(type(asked), vars(asked) | settings, "model_cfg")
        cfg.tie_embeddings &= not cfg.value_head
        cfg.resolve_heads()
    except ConfigError as error:
        raise ConfigError(f"config.json of model_cfg.pretrained={pretrained}: {error}") from None
    theirs = config.get("model_type", asked.family)
    if asked.family is not None and family_named(asked.family).name != family_named(str(theirs)).name:
        raise ConfigError(
            f"model_cfg.family={asked.family} contradicts pretrained={pretrained}, a {theirs} model; unset family"
        )
    unset, found = MegatronPPModelConfig().architecture(), cfg.architecture()
    if replaced := [
        key for key, value in asked.architecture().items() if value not in (unset.get(key), found.get(key))
    ]:
        logger.info("%s sets the architecture, in place of the recipe's %s", pretrained, ", ".join(replaced))
    return cfg


def _saved_settings(asked: MegatronPPModelConfig, saved: MegatronPPModelConfig) -> dict[str, Any]:
    """What the user added to the pretrained model stays as asked, so that a change of it is noticed on resuming."""
    known = asdict(saved) | {"family": architecture_of(saved)["model_cfg.family"] and saved.family}
    own = {"lora", "mtp", *(key for key in ("family", "value_head", *LAYER_PLUG_INS) if getattr(asked, key))}
    return {key: known[key] for key in (*ARCHITECTURE_KEYS, "family") if key not in own}


def _take_from_adapter(cfg: MegatronPPModelConfig, lora: LoRAConfig, saved: MegatronPPModelConfig | None) -> None:
    if saved and saved.lora and saved.lora.adapter == lora.adapter:
        settings = {key: getattr(saved.lora, key) for key in LORA_STRUCTURE_KEYS}
        cfg.tie_embeddings &= saved.tie_embeddings
    else:
        files = AdapterFiles(str(lora.adapter), cfg, outline_of(replace(cfg, lora=None)).names)
        settings = files.settings()
        cfg.tie_embeddings &= not files.unties_embeddings
        if cfg.pretrained:
            cfg.vocab_size = files.vocab_size or cfg.vocab_size
    cfg.lora = checked(LoRAConfig, vars(lora) | settings, "model_cfg.lora")
