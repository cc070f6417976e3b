"""Writes the files of an export that are not weights: its config, generation settings, tokenizer and processor.

The tokenizer is saved so that `AutoTokenizer`, which servers use, gives the same ids as in training. `AutoTokenizer`
does not always follow the rules in tokenizer.json. A tokenizer class such as Llama's builds its own, and some values of
`model_type`, such as qwen2, force their class on any folder that names no class of its own in `auto_map`. So the saved
files are loaded again, and all of their rules are compared with those of training.
"""

import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

from megatron_pp.checkpoint.assets import Assets, base_config, base_file
from megatron_pp.checkpoint.huggingface.base_files import Base
from megatron_pp.checkpoint.huggingface.base_layout import BaseLayout
from megatron_pp.checkpoint.inheritance import router_balancing
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.schema.dtypes import dtype_name
from megatron_pp.data.sft.default_template import DefaultFormat, template_of
from megatron_pp.data.tokenize.encoding import usual_stop_ids
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from megatron_pp.errors import CheckpointError, DataError
from megatron_pp.families.base_config import (
    add_fields_for_servers,
    config_from_base,
    is_multimodal,
    text_model_of,
    text_section,
)
from megatron_pp.families.family import BALANCE_FIELDS
from megatron_pp.families.registry import config_for, text_config
from megatron_pp.families.serving import serving_faults
from megatron_pp.storage.files import write_atomically, write_json, write_synced
from megatron_pp.storage.hub import read_json

logger = logging.getLogger(__name__)

_DTYPE_FIELDS = ("dtype", "torch_dtype")
_SETTINGS_FILE = "tokenizer_config.json"
_PLAIN_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
_OWN_CLASS = {"auto_map": {"AutoTokenizer": [None, "tokenization_as_trained.TokenizerAsTrained"]}}
_OWN_CLASS_FILE = "tokenization_as_trained.py"
_OWN_CLASS_CODE = '''from transformers import PreTrainedTokenizerFast


class TokenizerAsTrained(PreTrainedTokenizerFast):
    """Follows tokenizer.json. So does the class that is used without `trust_remote_code`."""
'''


def stop_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> list[int]:
    """Returns the ids of the stop tokens: those of training, and then the base model's own."""
    files = base_config(checkpoint), base_file(checkpoint, "generation_config.json")
    inherited = [number for file in files for number in _stated_stops(file) if _is_still_special(number, tokenizer)]
    return list(dict.fromkeys([*_trained_stops(checkpoint, tokenizer), *inherited]))


def model_config(checkpoint: Checkpoint, base: Base, layout: BaseLayout, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the export's config.json, apart from the ids of special tokens."""
    cfg = checkpoint.manifest.saved_model_cfg()
    length = checkpoint.manifest.longest_seq_len()
    if not base.config:
        config = config_for(cfg)
        if longest := max(length, base_config(checkpoint).get("max_position_embeddings", 0)):
            config["max_position_embeddings"] = longest
    else:
        is_text_model_alone = is_multimodal(base.config) and not layout.keeps_all_of_base
        config = config_from_base(text_model_of(base.config) if is_text_model_alone else base.config, cfg, length)
        # A server that would compute wrongly had better fail to load the model, as it does with the base.
        if not serving_faults(cfg):
            add_fields_for_servers(config, cfg)
        if (field := text_config(config)[0].mtp_field) and layout.prediction_layers is not None:
            text_section(config)[field] = layout.prediction_layers
    _set_dtype(config, dtype_name(dtype))
    _set_balance_coeff(config, router_balancing(checkpoint).get("aux_loss_coeff"))
    return config


def write_configs(
    checkpoint: Checkpoint,
    base: Base,
    config: dict[str, Any],
    tokenizer: Tokenizer | None,
    folder: Path,
    allow_other_token_rules: bool,
) -> None:
    """Writes all files but the weights. `config` comes from `model_config`."""
    own_format = Assets.of_checkpoint(checkpoint).own_chat_format()
    tokenizer_settings = save_tokenizer(tokenizer, own_format, folder) if tokenizer else {}
    text = text_section(config)
    stated = base_config(checkpoint)
    ids = _changed_token_ids(checkpoint, base, stated, tokenizer)
    if checkpoint.manifest.model_cfg.get("value_head"):  # transformers finds each row's last token by it
        ids["pad_token_id"] = _pad_id(stated | ids, tokenizer, tokenizer_settings, stop_ids(checkpoint, tokenizer))
    for name, value in ids.items():
        text[name] = value
        if name in config:
            config[name] = value
    write_json(folder / "config.json", config)
    if generation := base_file(checkpoint, "generation_config.json"):
        changed = _changed_token_ids(checkpoint, base, generation, tokenizer)
        write_json(folder / "generation_config.json", generation | changed)
    for name, content in base.files_for_servers.items():
        # A processor would prefer this older file to the template that training used.
        is_outdated = name == "chat_template.json" and (folder / "chat_template.jinja").exists()
        if (name.endswith(".py") or is_multimodal(config)) and not is_outdated:
            write_synced(folder / name, content)
    if tokenizer:
        keep_token_rules(tokenizer, folder, tokenizer_settings, allow_other_token_rules)


def write_files_beside_adapter(checkpoint: Checkpoint, tokenizer: Tokenizer, folder: Path) -> None:
    """Writes an adapter's tokenizer and generation config. Its template and stop tokens may differ from its base's."""
    settings = save_tokenizer(tokenizer, Assets.of_checkpoint(checkpoint).own_chat_format(), folder)
    keep_token_rules(tokenizer, folder, settings, may_differ=True)
    generation = base_file(checkpoint, "generation_config.json")
    write_json(folder / "generation_config.json", generation | {"eos_token_id": stop_ids(checkpoint, tokenizer)})


def save_tokenizer(tokenizer: Tokenizer, own_format: DefaultFormat | None, folder: Path) -> dict[str, Any]:
    """Saves the tokenizer, and returns its tokenizer_config.json. `own_format` is the template if it has none."""
    tokenizer.save(folder)
    if own_format and tokenizer.chat_template is None:
        write_atomically(folder / "chat_template.jinja", template_of(own_format, tokenizer.start_text))
    return read_json(folder / _SETTINGS_FILE)


def keep_token_rules(tokenizer: Tokenizer, folder: Path, settings: dict[str, Any], may_differ: bool) -> None:
    """Writes `settings` as tokenizer_config.json, with the fewest changes that make `AutoTokenizer` match training.

    The folder must already have any config.json. If no change helps, it raises CheckpointError, or warns with
    `may_differ`.
    """
    expected = _fingerprint_of_files(tokenizer)
    for changes in ({}, _PLAIN_CLASS, _PLAIN_CLASS | _OWN_CLASS):
        write_json(folder / _SETTINGS_FILE, settings | changes)
        if (settings | changes).get("auto_map") == _OWN_CLASS["auto_map"]:
            write_atomically(folder / _OWN_CLASS_FILE, _OWN_CLASS_CODE)
        if _loads_as(folder, expected):
            return
    fault = "AutoTokenizer loads the export's tokenizer with other rules than training had"
    if not may_differ:
        raise CheckpointError(fault, advice="to export it all the same, pass --allow-other-token-rules")
    logger.warning("%s", fault)
    write_json(folder / _SETTINGS_FILE, settings)
    if "auto_map" not in settings:
        (folder / _OWN_CLASS_FILE).unlink()


def _fingerprint_of_files(tokenizer: Tokenizer) -> str:
    """Returns the fingerprint that the saved tokenizer must have. The `bytes` tokenizer has rules only once saved."""
    if not isinstance(tokenizer, ByteTokenizer):
        return tokenizer.fingerprint
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save(Path(name))
        return load_tokenizer(name).fingerprint


def _loads_as(folder: Path, fingerprint: str) -> bool:
    try:
        return load_tokenizer(str(folder)).fingerprint == fingerprint
    except DataError:  # a class of another kind cannot read these files
        return False


def _changed_token_ids(
    checkpoint: Checkpoint, base: Base, stated: dict[str, Any], tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """Returns the ids of special tokens that differ from those that one of the base's files has `stated`."""
    ids: dict[str, Any] = {}
    if not base.config or (tokenizer and tokenizer.fingerprint != base.record.tokenizer):
        for name in ("bos_token_id", "pad_token_id"):
            ids[name] = stated[name] if _is_still_special(stated.get(name), tokenizer) else None
        if tokenizer and tokenizer.start_ids:
            ids["bos_token_id"] = tokenizer.start_ids[0]
    stated_stops = _stated_stops(stated)
    stops = stop_ids(checkpoint, tokenizer)
    if not base.config or not set(_trained_stops(checkpoint, tokenizer)) <= set(stated_stops) <= set(stops):
        ids["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    return ids


def _pad_id(
    stated: dict[str, Any], tokenizer: Tokenizer | None, settings: dict[str, Any], stops: list[int]
) -> int | None:
    """Returns the id that the tokenizer pads with. One that has none is given one, in its `settings`.

    A classifier scores the last token that is not padding, so a token that ends texts is the last choice.
    """
    added = tokenizer.added_tokens if tokenizer else {}
    choices: list[Any] = [number for number, token in added.items() if token == settings.get("pad_token")]
    if tokenizer is None or stated.get("pad_token_id") in added:
        choices.append(stated.get("pad_token_id"))
    if tokenizer:
        spare = sorted((tokenizer.special_ids & added.keys()) - set(stops), reverse=True)
        choices += [*(number for number in spare if "pad" in added[number].lower()), *spare]
    number = next((choice for choice in choices if choice is not None), None)
    if number is None and stops:
        number = stops[0]
        logger.warning(
            "only the stop token %d can pad, so transformers will score the token before a last stop", number
        )
    if number in added:
        settings["pad_token"] = added[number]
    return number


def _trained_stops(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> list[int]:
    return checkpoint.manifest.stop_ids or (sorted(usual_stop_ids(tokenizer)) if tokenizer else [])


def _stated_stops(stated: dict[str, Any]) -> list[Any]:
    ids = stated.get("eos_token_id")
    return [number for number in (ids if isinstance(ids, list) else [ids]) if number is not None]


def _set_dtype(config: dict[str, Any], name: str) -> None:
    """Sets the dtype in a config.json, and in each part of a multimodal model that states one too."""
    if not any(config.get(field) for field in _DTYPE_FIELDS):
        config |= dict.fromkeys(_DTYPE_FIELDS, name)
    elif all(config.get(field) in (None, name) for field in _DTYPE_FIELDS):
        return
    for section in [config, *(value for value in config.values() if isinstance(value, dict))]:
        section |= {field: name for field in _DTYPE_FIELDS if section.get(field)}


def _set_balance_coeff(config: dict[str, Any], coeff: float | None) -> None:
    """Sets the weight of the load-balancing loss that the routers were last trained with. A dense model has None."""
    family, fields = text_config(config)
    if coeff is not None and family.read_balance_coeff(fields) != coeff:
        text = text_section(config)
        text |= dict.fromkeys([field for field in BALANCE_FIELDS if field in text] or BALANCE_FIELDS[:1], coeff)


def _is_still_special(number: Any, tokenizer: Tokenizer | None) -> bool:
    """Returns whether an id of the base is a special token. Under another tokenizer it may be an ordinary word."""
    return isinstance(number, int) and (tokenizer is None or number in tokenizer.special_ids)
