"""Checks the URLs in a config. Only the keys listed here take a URL, so a new key refuses one by default."""

import re
from collections.abc import Iterator
from typing import Any

import fsspec

from megatron_pp.config.schema.keys import values_of
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import ENCODING_ADVICE, argument_without_credentials, checked_url, is_url, require_no_url

_TAKES_URLS = re.compile(
    r"data_cfg\.((phases\.\d+\.)?paths|validation\..+)|checkpoint_cfg\.(init_from|branch_from|mirror)"
)
_NAMES_A_FIELD = re.compile(r"data_cfg\.(text|prompt|response)_key")  # in JSON-LD, the name of a field is a URL
_START_OF_AN_ITEM = re.compile(r"\s*(:\s|,(?!\s*([]}]|['\"]?\Z)))")
"""This matches a colon, or a comma that is followed by neither another URL nor the end of a list."""


def with_checked_urls(value: Any, key: str = "") -> Any:
    """Returns the value of `key`, with the credentials of its URLs percent-encoded. Sections are changed in place.

    The fields of a plug-in are left alone, since only it knows what they mean.
    """
    if isinstance(value, Section):
        for name, item in values_of(value).items():
            # This changes only a value's spelling, so its origin stays as it was noted.
            object.__setattr__(value, name, with_checked_urls(item, f"{key}.{name}".removeprefix(".")))
    elif isinstance(value, list):
        keys = (f"{key}.{index}" if isinstance(item, Section) else key for index, item in enumerate(value))
        return list(map(with_checked_urls, value, keys))
    elif isinstance(value, dict):
        for name in value:
            require_no_url(name, f"a name in {key}")
        return {name: with_checked_urls(item, f"{key}.{name}") for name, item in value.items()}
    elif isinstance(value, str) and _TAKES_URLS.fullmatch(key):
        return checked_url(value, key)
    elif isinstance(value, str) and not _NAMES_A_FIELD.fullmatch(key):
        require_no_url(value, key)
    return value


def require_whole_urls(parsed: Any, text: str, where: str) -> None:
    """Raises ConfigError if parsing `text` as a list or a mapping may have split a URL's secret at a comma or colon.

    The second half of the secret would pass for another item of `parsed`, and be shown and stored. A URL is taken to
    end with its line.
    """
    if "@" not in text and "?" not in text:
        return
    next_url = re.compile(rf"\b({'|'.join(map(re.escape, fsspec.available_protocols()))})(://|::)|\n")
    for url in filter(_may_end_inside_a_url, _strings_in(parsed)):
        as_typed = r"\s+".join(map(re.escape, url.split()))  # YAML folds lines
        for found in re.finditer(rf"(?<!['\"]){as_typed}(?=\s*([],}}#]|:\s))", text):
            after = next_url.split(text[found.end() :], maxsplit=1)[0]
            may_cut_login = "@" in after and re.search(r"://[^/]*[:@]", url + after[0])
            may_cut_query = re.search(r"\?[^/]*=", url) and _START_OF_AN_ITEM.match(after)
            if may_cut_login or may_cut_query:
                shown = argument_without_credentials(url + after)
                raise ConfigError(
                    f"{where}: cannot tell where the URL {shown} ends", advice=f"put it in quotes, {ENCODING_ADVICE}"
                )


def _may_end_inside_a_url(item: str) -> bool:
    """Returns whether `item` is a URL, or a piece like `{dev: [https://me:a` of a mapping that was split as a list."""
    return is_url(item) or (item.startswith("{") and "://" in item)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings_in(item)
