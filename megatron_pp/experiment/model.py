"""Completes a model's config from its family and from the files that it names, and checks it against its modules."""

from dataclasses import replace

from megatron_pp.config.lora import LORA_STRUCTURE_KEYS, LoRAConfig
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.moe import MOE_TRAINING_KEYS
from megatron_pp.config.overrides.url_keys import with_checked_urls
from megatron_pp.config.schema.keys import checked
from megatron_pp.config.schema.origins import fill, is_open
from megatron_pp.config.schema.plugins import require_plug_ins
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.outside_modules import require_sound_modules
from megatron_pp.experiment.starting_weights import follow_adapter, require_honoured, with_pretrained
from megatron_pp.families.registry import (
    family_named,
    family_of,
    with_family_defaults,
)
from megatron_pp.lora.peft_files import AdapterFiles
from megatron_pp.lora.saved_layout import SavedLayout
from megatron_pp.model.moe.router import Router
from megatron_pp.model.parallel_support import require_parallel_support
from megatron_pp.outline import Outline


def resolve_model(asked: MegatronPPModelConfig, saved: MegatronPPModelConfig | None = None) -> MegatronPPModelConfig:
    """Returns a validated copy with everything filled in, except perhaps the vocabulary size. Raises ConfigError.

    What `pretrained` and `lora.adapter` set is taken from `saved` if that names the same ones, so their files may be
    gone.
    """
    return resolve_model_with_outline(asked, saved)[0]


def resolve_model_with_outline(
    asked: MegatronPPModelConfig, saved: MegatronPPModelConfig | None = None
) -> tuple[MegatronPPModelConfig, Outline | None]:
    """Returns what `resolve_model` does, and the outline that its checks built, if that is of this very config."""
    cfg = asked = with_checked_urls(checked(MegatronPPModelConfig, asked, "model_cfg"), "model_cfg")
    require_plug_ins(cfg, "model_cfg")
    if cfg.pretrained is not None:
        cfg = with_pretrained(cfg, saved)
    elif cfg.family is not None:
        cfg = with_family_defaults(cfg, family_named(cfg.family))
    cfg = cfg.resolved()
    if mismatch := family_of(cfg).mismatch(cfg):
        raise ConfigError(f"model_cfg.family={cfg.family} {mismatch}", advice="change that, or unset family")
    if cfg.lora and cfg.moe and is_open(cfg.moe, "bias_update_rate"):
        fill(cfg.moe, "default", bias_update_rate=0.0)  # the biases belong to the frozen base
    if cfg.lora and cfg.lora.adapter:
        _take_from_adapter(cfg, cfg.lora, saved)
    if cfg.pretrained or (cfg.lora and cfg.lora.adapter):
        require_honoured(asked, cfg)
    outline = Outline(cfg) if cfg.vocab_size else outline_of(cfg)
    require_sound_modules(outline)
    require_parallel_support(outline.distinct_layers, cfg.parallel)
    if outline.targets:
        # The class of a checkpoint's base is known only once that is loaded, and is checked again then.
        multimodal_type = outline.names.family.multimodal_type
        may_be_multimodal = multimodal_type is not None and (cfg.family == multimodal_type or not cfg.pretrained)
        SavedLayout(outline.targets, outline.targets.lora.save_format, may_be_multimodal).require_supported()
    if cfg.moe and cfg.lora and not _trains_routers(outline):
        # A router's losses would only bend the adapters below it towards sending tokens elsewhere.
        fill(cfg.moe, "default", **{key: 0.0 for key in MOE_TRAINING_KEYS if is_open(cfg.moe, key)})
        return cfg, None
    return cfg, outline if cfg.vocab_size else None


def _trains_routers(outline: Outline) -> bool:
    routers = (module for module in outline.decoder.modules() if isinstance(module, Router))
    return any(parameter.requires_grad for router in routers for parameter in router.parameters())


def outline_of(cfg: MegatronPPModelConfig) -> Outline:
    """Returns the model's outline, even before the data has given a vocabulary size. No layer depends on that."""
    return Outline(replace(cfg, vocab_size=cfg.vocab_size or 1))


def _take_from_adapter(cfg: MegatronPPModelConfig, lora: LoRAConfig, saved: MegatronPPModelConfig | None) -> None:
    """Fills in the settings that `lora.adapter` was trained with, from `saved` if that names it, else from its
    files."""
    if saved and saved.lora and saved.lora.adapter == lora.adapter:
        settings = {key: getattr(saved.lora, key) for key in LORA_STRUCTURE_KEYS}
        fill(cfg, "weights", tie_embeddings=cfg.tie_embeddings and saved.tie_embeddings)
    else:
        files = AdapterFiles(str(lora.adapter), cfg, outline_of(replace(cfg, lora=None)).names)
        settings = files.settings()
        follow_adapter(cfg, files.weightless_settings)
        fill(cfg, "weights", tie_embeddings=cfg.tie_embeddings and not files.unties_embeddings)
        if cfg.pretrained:
            fill(cfg, "weights", vocab_size=files.vocab_size or cfg.vocab_size)
    theirs = checked(LoRAConfig, settings, "model_cfg.lora")
    fill(lora, "weights", **{key: getattr(theirs, key) for key in settings})
