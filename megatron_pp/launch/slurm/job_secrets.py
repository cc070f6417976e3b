"""Keeps the logins and signatures in URLs out of a batch script, which SLURM stores and people share.

An override that has one is written as `key=$MEGATRON_PP_URL_KEY`. The job inherits that variable from the environment
of sbatch, and each rank puts its value back. So the secret is on no command line of the job either, where `ps` and
SLURM's accounting would show it. Anywhere else, a secret is refused.
"""

import os
import re
from collections.abc import Iterable

from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import argument_without_credentials, redacted, without_credentials

# These look like a login, but hold no secret.
_IMAGE_DIGEST = re.compile(r"@sha256:[0-9a-f]{64}")
_REGISTRY_USER = re.compile(r"(?<=docker://)[^\s:/@]+@")
_VARIABLE = r"\$(?:\w+|\{\w+\})"
_FROM_VARIABLES = re.compile(rf"(?<=://)(?:[^\s:/@]*:)?{_VARIABLE}@|:{_VARIABLE}(?![^\s/]*@)")  # a login, or a port


def without_secret(override: str) -> str:
    """Returns the override as a script may hold it."""
    key, _, value = override.partition("=")
    return _placeholder(key) if _has_secret(value) else override


def secrets_of(overrides: Iterable[str]) -> dict[str, str]:
    """Returns the variables that a job needs, once its overrides have been through `without_secret`."""
    secrets: dict[str, str] = {}
    for override in overrides:
        key, _, value = override.partition("=")
        variable = _variable(key)
        if _has_secret(value) and secrets.setdefault(variable, value) != value:
            raise ConfigError(
                f"two overrides have credentials, and the job would take both from {variable}",
                advice=f"give {key} once, or a name that differs in a letter or digit",
            )
    return secrets


def with_secrets_from_environment(overrides: Iterable[str]) -> list[str]:
    """Undoes `without_secret`: it replaces each placeholder with the value of its environment variable."""
    restored = []
    for override in overrides:
        key = override.partition("=")[0]
        if override == _placeholder(key):
            if not (value := os.environ.get(_variable(key))):
                raise ConfigError(
                    f"{key} has credentials, so it comes from the variable {_variable(key)}, which is not set",
                    advice="export that where you run sbatch, and let any --wrapper or container pass it on",
                )
            override = f"{key}={value}"
        restored.append(override)
    return restored


def refuse_secret_in_flag(text: str, flag: str) -> None:
    """Raises ConfigError if `text`, the value of `flag`, has a URL with a login or a signature."""
    text = _without_image_parts(text)
    if without_credentials(text) != text:
        raise ConfigError(
            f"{flag} has a URL with a login or a signature, which would be stored in the job's script",
            advice="give it through a variable or the tool's own credentials file: the job inherits sbatch's variables",
        )


def refuse_secret_in_setup(line: str, name: str) -> None:
    """Raises ConfigError if a set-up line has a URL with a query, or with a login that is not from variables."""
    line = _FROM_VARIABLES.sub("", _without_image_parts(line))
    if redacted(line) != line:
        raise ConfigError(
            f"{name} has a URL with a login or a query, which would be stored in the job's script",
            advice="export the URL where you run sbatch and use that variable, or `source` a private file in the line",
        )


def _without_image_parts(text: str) -> str:
    return _REGISTRY_USER.sub("", _IMAGE_DIGEST.sub("", text))


def _has_secret(value: str) -> bool:
    return argument_without_credentials(value) != value


def _placeholder(key: str) -> str:
    return f"{key}=${_variable(key)}"


def _variable(key: str) -> str:
    """Returns the environment variable that carries the secret of `key`. scripts/train.sbatch builds the same name."""
    return "MEGATRON_PP_URL_" + re.sub("[^A-Z0-9]", "_", key.upper())
