"""The text of config.yaml."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from megatron_pp.config.schema import field_types, section_type, split_optional
from megatron_pp.errors import ConfigError

CONFIG_FORMAT_VERSION = 1


def yaml_of(values: dict[str, Any]) -> str:
    text = OmegaConf.to_yaml({"format_version": CONFIG_FORMAT_VERSION, **_escaped(values)})
    return re.sub(r"(?im)^( *\w+: )(none)$", r"\1'\2'", text)  # without quotes it would unset the key


def read_yaml(path: Path, root: type) -> dict[str, Any]:
    """The values for the dataclass `root`. As in an override, None without quotes unsets a key."""
    try:
        values = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
        scalars = [token for token in yaml.scan(path.read_bytes()) if isinstance(token, yaml.ScalarToken)]
    except Exception as error:  # the file system, YAML and omegaconf raise unrelated families of errors
        raise ConfigError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict) or not values:
        raise ConfigError(f"{path} is not a config; it must map section names such as model_cfg to their keys")
    version = values.pop("format_version", CONFIG_FORMAT_VERSION)
    if str(version) != str(CONFIG_FORMAT_VERSION):
        raise ConfigError(
            f"{path} has format_version {version}, and this release reads {CONFIG_FORMAT_VERSION}; upgrade megatron_pp"
        )
    bare_nones = {(a.value, b.value) for a, b in itertools.pairwise(scalars) if b.plain and b.value.lower() == "none"}
    return _with_unset(values, root, bare_nones)


def _with_unset(values: dict[Any, Any], section: type, bare_nones: set[tuple[str, str]]) -> dict[str, Any]:
    result = {str(name): value for name, value in values.items()}
    for name, annotation in field_types(section).items():
        value, inner = result.get(name), section_type(annotation)
        if inner and isinstance(value, dict):
            result[name] = _with_unset(value, inner, bare_nones)
        elif isinstance(value, str) and (name, value) in bare_nones and split_optional(annotation)[1]:
            result[name] = None
    return result


def _escaped(value: Any) -> Any:
    """omegaconf would read `${` in a path as an interpolation."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
