"""The files of an export that are not weights: its config, its generation settings and its tokenizer."""

import json
import logging
import unicodedata
from pathlib import Path
from typing import Any

import torch

from megatron_pp.checkpoint.assets import base_config, base_file
from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.checkpoint.inheritance import router_balancing
from megatron_pp.config.dtypes import dtype_name
from megatron_pp.data.encoding import usual_stop_ids
from megatron_pp.data.tokenizer import Tokenizer, load_tokenizer
from megatron_pp.errors import CheckpointError, DataError
from megatron_pp.families.family import BALANCE_FIELDS
from megatron_pp.families.registry import config_for, text_config
from megatron_pp.storage.files import write_atomically

logger = logging.getLogger(__name__)

_CARRIED_OVER = ("max_position_embeddings", "initializer_range", *BALANCE_FIELDS)
_SAMPLE = "It's 2048  tokens:\n\n\tdef f(x): return 'e\u0301 世界'"


def stop_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> list[int]:
    """Those that training taught, then the base model's own."""
    trained = checkpoint.manifest.stop_ids or (sorted(usual_stop_ids(tokenizer)) if tokenizer else [])
    files = base_config(checkpoint), base_file(checkpoint, "generation_config.json")
    stated = (file.get("eos_token_id") for file in files)
    inherited: list[Any] = [number for ids in stated for number in (ids if isinstance(ids, list) else [ids])]
    return list(dict.fromkeys([*trained, *(number for number in inherited if _is_still_special(number, tokenizer))]))


def write_configs(checkpoint: Checkpoint, folder: Path, tokenizer: Tokenizer | None, dtype: torch.dtype) -> None:
    cfg = checkpoint.manifest.saved_model_cfg()
    # This comes first, so that a family which is not loaded is reported under its config key.
    of_the_model = config_for(cfg, base_file(checkpoint, "config.json").get("model_type"))
    imported, stops = base_config(checkpoint), stop_ids(checkpoint, tokenizer)

    def token_ids(stated: dict[str, Any]) -> dict[str, Any]:
        ids = {key: stated.get(key) for key in ("bos_token_id", "pad_token_id")}
        ids = {key: number if _is_still_special(number, tokenizer) else None for key, number in ids.items()}
        ids |= {"bos_token_id": tokenizer.start_ids[0]} if tokenizer and tokenizer.start_ids else {}
        return ids | {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}

    config: dict[str, Any] = {
        **token_ids(imported),
        **{key: imported[key] for key in _CARRIED_OVER if key in imported},
        **of_the_model,
        "dtype": dtype_name(dtype),
        "torch_dtype": dtype_name(dtype),
    }
    config |= _balance_fields(checkpoint, config)
    if trained := checkpoint.manifest.longest_seq_len():
        config["max_position_embeddings"] = max(trained, config.get("max_position_embeddings", 0))
    write_json(folder / "config.json", config)
    if generation := base_file(checkpoint, "generation_config.json"):
        write_json(folder / "generation_config.json", generation | token_ids(generation))
    if tokenizer is not None:
        tokenizer.save(folder)


def require_same_token_rules(folder: Path, tokenizer: Tokenizer, is_allowed: bool) -> None:
    """For some families, such as Qwen2, AutoTokenizer replaces the rules in a folder's files with the family's own."""
    if _loads_the_same(folder, tokenizer, _SAMPLE):
        return
    fault = "AutoTokenizer gives this model its family's own rules, which split text otherwise than in training"
    fix = "load the tokenizer with PreTrainedTokenizerFast.from_pretrained"
    if _loads_the_same(folder, tokenizer, unicodedata.normalize("NFC", _SAMPLE)):
        logger.warning("AutoTokenizer composes this model's text (NFC), and training did not; to avoid that, %s", fix)
    elif is_allowed:
        logger.warning("%s; %s", fault, fix)
    else:
        raise CheckpointError(
            f"{fault}", advice=f"to export it all the same, pass --allow-other-token-rules, and {fix}"
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def _balance_fields(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, float]:
    """Returns the fields that `config` needs to state the balance loss that the routers were last trained with."""
    coeff = router_balancing(checkpoint).get("aux_loss_coeff")
    stated = [field for field in BALANCE_FIELDS if field in config]
    if coeff is None or (coeff == 0 and not stated and text_config(config)[0].read_balance_coeff(config) == 0):
        return {}  # the model is dense, or its family balances by a selection bias
    return dict.fromkeys(stated or BALANCE_FIELDS[:1], coeff)


def _is_still_special(number: Any, tokenizer: Tokenizer | None) -> bool:
    """Under another tokenizer, an id of the base model's may be an ordinary word."""
    return isinstance(number, int) and (tokenizer is None or number in tokenizer.special_ids)


def _loads_the_same(folder: Path, tokenizer: Tokenizer, text: str) -> bool:
    try:
        expected = tokenizer.encode([text])[0].tolist()
    except DataError:  # a tokenizer need not know these characters
        return True
    try:
        return load_tokenizer(str(folder)).encode([text])[0].tolist() == expected
    except DataError:
        return False
