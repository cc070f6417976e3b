"""What a run takes over from the checkpoint that it starts from, beyond that checkpoint's own config."""

from typing import Any

from megatron_pp.checkpoint.assets import PRETRAINED_FOLDER
from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.config.moe import MOE_TRAINING_KEYS, MoEConfig
from megatron_pp.errors import MegatronPPError
from megatron_pp.families.family import Family
from megatron_pp.families.registry import text_config
from megatron_pp.hub import read_json


def trained_length(checkpoint: Checkpoint) -> int | None:
    """Returns the longest sequence that the weights have been trained on, in a pretrained base too, if it is known."""
    _, base = _base_of(checkpoint)
    if checkpoint.manifest.model_cfg["pretrained"] and not base.get("max_position_embeddings"):
        return None  # its run may have been far shorter than its pretraining
    return max(checkpoint.manifest.longest_seq_len(), base.get("max_position_embeddings") or 0) or None


def router_balancing(checkpoint: Checkpoint) -> dict[str, float]:
    """Returns the keys of `moe` that the routers were last trained with. LoRA sets them to 0 while it freezes those."""
    manifest = checkpoint.manifest
    if not (moe := manifest.model_cfg["moe"]):
        return {}
    own = {key: moe[key] for key in MOE_TRAINING_KEYS}
    had_lora = manifest.extra.get("experiment", {}).get("model_cfg", {}).get("lora")  # an average has merged it
    if any(own.values()) or not had_lora:
        return own
    if inherited := manifest.extra.get("identity", {}).get("parents_balancing"):
        return inherited
    family, base = _base_of(checkpoint)
    return own | {"aux_loss_coeff": family.read_balance_coeff(base) if family else MoEConfig.aux_loss_coeff}


def _base_of(checkpoint: Checkpoint) -> tuple[Family | None, dict[str, Any]]:
    """Returns the family and config.json of a pretrained base. A checkpoint in a store has not been fetched yet."""
    try:
        return text_config(read_json(checkpoint.folder / PRETRAINED_FOLDER / "config.json"))
    except MegatronPPError:
        return None, {}
