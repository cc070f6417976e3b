"""What a run takes over from the checkpoint that it starts from, beyond that checkpoint's own config."""

from megatron_pp.checkpoint.assets import PRETRAINED_FOLDER, base_config
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.moe import MOE_TRAINING_KEYS, MoEConfig
from megatron_pp.families.registry import text_config


def trained_length(checkpoint: Checkpoint) -> int | None:
    """Returns the longest sequence that the weights have been trained on, in a pretrained base too, if it is known."""
    manifest, of_the_base = checkpoint.manifest, base_config(checkpoint).get("max_position_embeddings")
    # A checkpoint in a store lists its base's config.json, but that has not been fetched yet.
    has_base = manifest.model_cfg["pretrained"] or f"{PRETRAINED_FOLDER}/config.json" in manifest.files
    if has_base and not of_the_base:
        return None  # its runs may have been far shorter than its pretraining
    return max(manifest.longest_seq_len(), of_the_base or 0) or None


def router_balancing(checkpoint: Checkpoint) -> dict[str, float]:
    """Returns the keys of `moe` that the routers were last trained with. LoRA sets them to 0 while it freezes those."""
    manifest, cfg = checkpoint.manifest, checkpoint.manifest.saved_model_cfg()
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
