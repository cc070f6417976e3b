"""Finds the settings of a model that vLLM or SGLang would serve wrongly. Each family declares its own."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.base_config import model_of
from megatron_pp.families.registry import family_of


def serving_faults(cfg: MegatronPPModelConfig, base_config: Mapping[str, Any] | None = None) -> list[str]:
    """Returns a sentence for each setting of a resolved model that a server would ignore or fail to load.

    `base_config` is the config.json of the folder that the model started from. What a server already gets wrong in
    that folder is left out, since the export is then served as its base is.
    """
    family = family_of(cfg, base_config.get("model_type") if base_config else None)
    faults = [fault for fault in family.serving_faults if fault.applies(cfg)]
    if base_config and faults:
        base = model_of(base_config, cfg)
        faults = [fault for fault in faults if not (fault.applies(base) and _agree(cfg, base, fault.key))]
    return [
        f"{fault.server} does not follow model_cfg.{fault.key}: in the family {family.name}, it {fault.cause}."
        for fault in faults
    ]


def _agree(cfg: MegatronPPModelConfig, other: MegatronPPModelConfig, key: str) -> bool:
    return bool(attrgetter(key)(cfg) == attrgetter(key)(other))
