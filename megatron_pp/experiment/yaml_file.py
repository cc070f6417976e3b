"""Writes and reads the YAML text of config.yaml."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

import msgspec
import yaml
from omegaconf import OmegaConf

from megatron_pp.config.overrides.url_keys import require_whole_urls
from megatron_pp.config.schema.fields import field_types
from megatron_pp.config.schema.keys import item_type, plug_in_type, section_type, split_optional
from megatron_pp.config.schema.limits import MAX_YAML_NODES
from megatron_pp.errors import ConfigError
from megatron_pp.migrations.config import upgrade_experiment
from megatron_pp.utils.urls import ENCODING_ADVICE, argument_without_credentials

CONFIG_FORMAT_VERSION = 1

_NEEDS_QUOTES = re.compile(r"none|y|n|[-+]?\.?\d[\d_.:e+-]*", re.IGNORECASE)
"""PyYAML would leave these strings bare, and we, OmegaConf or another reader would take them for another type."""


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes config.yaml, with libyaml if that is there. `OmegaConf.to_yaml` would slow the start of every run."""


def _represent_string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="'" if _NEEDS_QUOTES.fullmatch(text) else None)


_Dumper.add_representer(str, _represent_string)


def yaml_of(values: dict[str, Any]) -> str:
    """Returns the text of a config.yaml from which `read_yaml` reads `values` back."""
    plain = msgspec.to_builtins(values, enc_hook=os.fspath)  # a config that is not resolved may hold a Path
    content = {"format_version": CONFIG_FORMAT_VERSION, **_escaped(plain)}
    return yaml.dump(content, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def read_yaml(path: Path, root: type) -> dict[str, Any]:
    """Returns the values in a config file for the dataclass `root`. As in an override, a bare None unsets a key."""
    text = ""
    try:
        text = path.read_text(encoding="utf-8", errors="replace")
        loaded = OmegaConf.load(path, max_yaml_expanded_nodes=MAX_YAML_NODES)
        values = OmegaConf.to_container(loaded, resolve=True)
        scalars = [token for token in yaml.scan(text) if isinstance(token, yaml.ScalarToken)]
    except Exception as error:  # the file system, YAML and omegaconf raise unrelated families of errors
        if argument_without_credentials(text) != text:
            raise _unreadable(path, error) from None
        raise ConfigError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    require_whole_urls(OmegaConf.to_container(loaded), text, str(path))
    if not isinstance(values, dict) or not values:
        raise ConfigError(f"{path} is not a config", advice="it must map section names such as model_cfg to their keys")
    version = values.pop("format_version", CONFIG_FORMAT_VERSION)
    if str(version) != str(CONFIG_FORMAT_VERSION):
        raise ConfigError(
            f"{path} has format_version {version}, and this release reads {CONFIG_FORMAT_VERSION}",
            advice="upgrade megatron_pp",
        )
    bare_nones = {
        (key.value, value.value)
        for key, value in itertools.pairwise(scalars)
        if value.plain and value.value.lower() == "none"
    }
    return _with_unset(upgrade_experiment(values), root, bare_nones)


def _unreadable(path: Path, error: Exception) -> ConfigError:
    """Returns an error that gives only the place, since the parser's own message may quote a piece of a credential."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        path_and_place = f"{path}, line {error.problem_mark.line + 1}"
    else:
        key = str(getattr(error, "full_key", None) or "").partition("://")[0]
        path_and_place = f"{path}, key {key}" if key else str(path)
    return ConfigError(
        f"cannot read {path_and_place} ({type(error).__name__})",
        advice=f"correct it. If a URL is there, put it in quotes, and {ENCODING_ADVICE}",
    )


def _with_unset(value: Any, annotation: Any, bare_nones: set[tuple[str, str]]) -> Any:
    """Returns `value` with None in each optional key that the file sets to the word None without quotes.

    `bare_nones` holds each such key with the word as it is spelled there.
    """
    if isinstance(value, list):
        return [_with_unset(item, item_type(annotation, index), bare_nones) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    kind = plug_in_type(annotation)
    section = kind.registered.get(str(value.get("tag"))) if kind else section_type(annotation)
    if section is None:
        return value
    result = {str(name): item for name, item in value.items()}
    for name, hint in field_types(section).items():
        if name in result:
            is_none = isinstance(result[name], str) and (name, result[name]) in bare_nones and split_optional(hint)[1]
            result[name] = None if is_none else _with_unset(result[name], hint, bare_nones)
    return result


def _escaped(value: Any) -> Any:
    """Escapes what OmegaConf would not read literally in the strings of `value`: each `${`, and an escaped `???`."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\\+\?\?\?", value):
        return "\\" + value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
