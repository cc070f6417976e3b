"""The settings that a run inherits from the checkpoint that it starts from, beyond that checkpoint's own config."""

from megatron_pp.checkpoint.assets import PRETRAINED_FOLDER, base_config
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.moe import MOE_TRAINING_KEYS, MoEConfig
from megatron_pp.families.registry import text_config


def trained_length(checkpoint: Checkpoint) -> int | None:
    """Returns the longest sequence that the weights have been trained on, in a pretrained base too, if it is known."""
    manifest = checkpoint.manifest
    base_length = base_config(checkpoint).get("max_position_embeddings")
    # The manifest of a checkpoint in an object store lists the base's config.json before that has been downloaded.
    has_base = manifest.model_cfg["pretrained"] or f"{PRETRAINED_FOLDER}/config.json" in manifest.files
    if has_base and not base_length:
        return None  # the runs' sequences may have been far shorter than those of pretraining
    return max(manifest.longest_seq_len(), base_length or 0) or None


def router_balancing(checkpoint: Checkpoint) -> dict[str, float]:
    """Returns the load-balancing keys of `moe` that the routers were last trained with.

    LoRA sets these keys to 0 while it freezes the routers, so for a LoRA run they come from its parent or its base.
    """
    manifest = checkpoint.manifest
    cfg = manifest.saved_model_cfg()
    if cfg.moe is None:
        return {}
    own = {key: getattr(cfg.moe, key) for key in MOE_TRAINING_KEYS}
    # An average has merged its adapters, so only the record of its run tells that it had any.
    had_lora = cfg.lora or manifest.extra.get("experiment", {}).get("model_cfg", {}).get("lora")
    if any(own.values()) or not had_lora:
        return own
    if inherited := manifest.extra.get("identity", {}).get("parents_balancing"):
        return own | inherited
    if "model_type" in (base := base_config(checkpoint)):
        family, fields = text_config(base)
        return own | {"aux_loss_coeff": family.read_balance_coeff(fields)}
    return own | {"aux_loss_coeff": MoEConfig.aux_loss_coeff}
