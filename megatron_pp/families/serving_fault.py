"""The settings that an inference server gets wrong: the record in which a family declares one, and the shared ones.

They are those of vLLM 0.36 and SGLang 1.0.1. `benchmarks/check_servers.py` shows each one with the server's code.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.modules.rope import yarn_magnitude

VLLM = "vLLM"
SGLANG = "SGLang"


class ServingFault(NamedTuple):
    """A setting that a server ignores or cannot load, whatever config.json says."""

    server: str
    key: str
    """The setting's dotted key under `model_cfg`."""
    cause: str
    """What the server does instead, as words that follow "it"."""
    applies: Callable[[MegatronPPModelConfig], object]
    """Returns a true value for a resolved model that has the fault."""


def depends_on_yarn_keys(cfg: MegatronPPModelConfig, *keys: str) -> bool:
    """Returns whether YaRN would scale the rotated features otherwise without these keys of `rope_scaling`."""
    if cfg.rope_scaling is None:
        return False
    without_them = replace(cfg.rope_scaling, **dict.fromkeys(keys))  # type: ignore[arg-type]
    return not math.isclose(yarn_magnitude(cfg.rope_scaling), yarn_magnitude(without_them), rel_tol=1e-4)


SGLANG_ATTENTION_FACTOR = ServingFault(
    SGLANG,
    "rope_scaling.attention_factor",
    "derives that factor from YaRN's other keys",
    lambda cfg: depends_on_yarn_keys(cfg, "attention_factor"),
)
SGLANG_WINDOW = ServingFault(
    SGLANG, "sliding_window", "attends to the whole sequence", lambda cfg: "sliding_attention" in cfg.all_layer_types
)
SGLANG_HEAD_DIM = ServingFault(
    SGLANG,
    "head_dim",
    "takes hidden_size / num_attention_heads for the width of a head",
    lambda cfg: cfg.head_dim != cfg.hidden_size / cfg.num_attention_heads,
)
SGLANG_TIED = ServingFault(SGLANG, "tie_embeddings", "leaves the head without weights", lambda cfg: cfg.tie_embeddings)
VLLM_TIED = SGLANG_TIED._replace(server=VLLM)
VLLM_ONLY_YARN = ServingFault(
    VLLM, "rope_scaling.kind", "knows only yarn", lambda cfg: cfg.rope_scaling and cfg.rope_scaling.kind != "yarn"
)
