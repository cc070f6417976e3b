"""Saves a tokenizer beside a config.json so that `AutoTokenizer`, which servers use, gives the ids of training.

`AutoTokenizer` does not always take the rules in tokenizer.json. A tokenizer class such as Llama's builds its own, and
some values of `model_type`, such as qwen2, force their class on any folder that names no class of its own in
`auto_map`. So the saved files are loaded again, and all of their rules are compared with those of training.
"""

import logging
import tempfile
from pathlib import Path
from typing import Any

from megatron_pp.data.sft.default_template import OwnFormat, template_of
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from megatron_pp.errors import CheckpointError, DataError
from megatron_pp.storage.files import write_atomically, write_json
from megatron_pp.storage.hub import read_json

logger = logging.getLogger(__name__)

_SETTINGS_FILE = "tokenizer_config.json"
_PLAIN_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
_OWN_CLASS = {"auto_map": {"AutoTokenizer": [None, "tokenization_as_trained.TokenizerAsTrained"]}}
_OWN_CLASS_FILE = "tokenization_as_trained.py"
_OWN_CLASS_CODE = '''from transformers import PreTrainedTokenizerFast


class TokenizerAsTrained(PreTrainedTokenizerFast):
    """Follows tokenizer.json. So does the class that is used without `trust_remote_code`."""
'''


def save_tokenizer(tokenizer: Tokenizer, own_format: OwnFormat | None, folder: Path) -> dict[str, Any]:
    """Returns the settings that were saved. `own_format` becomes the chat template of a tokenizer that has none."""
    tokenizer.save(folder)
    if own_format and tokenizer.chat_template is None:
        write_atomically(folder / "chat_template.jinja", template_of(own_format, tokenizer.start_text))
    return read_json(folder / _SETTINGS_FILE)


def keep_token_rules(tokenizer: Tokenizer, folder: Path, settings: dict[str, Any], may_differ: bool) -> None:
    """Writes `settings` into a folder that has its config.json, with the fewest changes that keep the rules."""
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
    """`bytes` has rules only once it is saved."""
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
