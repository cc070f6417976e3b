"""Finds the driver of a URL or a plain path, and opens it."""

from typing import Any

import fsspec

from megatron_pp.errors import ConfigError
from megatron_pp.storage.drivers import BucketDriver, Driver, HubDriver, WebDriver
from megatron_pp.storage.s3 import S3Driver
from megatron_pp.utils.urls import without_credentials

_DRIVERS: dict[str, type[Driver]] = {
    **dict.fromkeys(("s3", "s3a"), S3Driver),
    **dict.fromkeys(("gs", "gcs", "abfs", "abfss", "az"), BucketDriver),
    **dict.fromkeys(("http", "https"), WebDriver),
    "hf": HubDriver,
}
_PACKAGES = {"s3": "'megatron_pp[s3]'", "s3a": "'megatron_pp[s3]'", "http": "aiohttp", "https": "aiohttp"}


def driver_class(url: str, key: str) -> type[Driver]:
    """Returns the driver class of a URL, or raises ConfigError, naming the setting `key`, if it is not installed."""
    protocols = [protocol for protocol, _ in _links(url)]
    named = f"{key}={without_credentials(url)}"
    for protocol in protocols:
        try:
            fsspec.get_filesystem_class(protocol)
        except ValueError:
            raise ConfigError(
                f"{named}: fsspec knows no protocol {protocol!r}",
                advice="correct it (s3, gs, az, https, sftp...), or install the package that adds it",
            ) from None
        except ImportError as error:
            fix = f"pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else str(error).splitlines()[0]
            raise ConfigError(f"{named} needs a driver for {protocol}", advice=fix) from None
    return _DRIVERS.get(protocols[0], Driver)


def open_driver(kind: type[Driver], url: str) -> Driver:
    """Opens a new client, which is not shared and caches no listing. Some drivers connect at once."""
    links: list[str] = []
    options: dict[str, dict[str, Any]] = {}
    for protocol, given in _links(url):
        link, needed = _DRIVERS.get(protocol, Driver).prepare(given)
        links.append(link)
        options[protocol] = {"use_listings_cache": False, "skip_instance_cache": True, **needed}
    fs, root = fsspec.url_to_fs("::".join(links), **(options if len(links) > 1 else options[protocol]))
    if any(mark in without_credentials(url) and mark not in root for mark in "?#"):
        raise ValueError("its driver would drop all that follows a ? or a #")
    return kind(fs, root)


def _links(url: str) -> list[tuple[str, str]]:
    """Returns the protocol and the text of each link of a chain, such as `simplecache::s3://bucket`."""
    links = url.split("::") if "://[" not in url else [url]  # an IPv6 address is no chain
    return [(link.partition("://")[0] if "://" in link or not url.endswith(link) else "file", link) for link in links]
