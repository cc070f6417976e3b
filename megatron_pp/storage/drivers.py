"""Opens object stores through fsspec, and turns their drivers' errors into ours."""

import contextlib
import errno
from collections.abc import Iterator
from typing import Any

import fsspec

from megatron_pp.errors import ConfigError, MegatronPPError, NotInStoreError, StoreDownError, StoreRefusedError
from megatron_pp.urls import split_login, without_credentials, without_secrets

_S3 = ("s3", "s3a")
# Callers try again themselves, and should hear of an outage soon. s3fs bounds each connect and read.
_S3_CLIENT = {"retries": {"total_max_attempts": 2, "mode": "standard"}}
_PACKAGES = {"s3": "'megatron_pp[s3]'", "s3a": "'megatron_pp[s3]'", "http": "aiohttp", "https": "aiohttp"}
_DENIED_STATUSES, _MISSING_STATUSES, _PASSING_STATUSES = (401, 403), (404, 410), (408, 409, 425, 429)
_LASTING_ERRNOS = (errno.EEXIST, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EROFS)


def open_store(url: str, key: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a URL or a plain path, and the path in it. `key` is the setting that errors name.

    Listings are not cached. For S3, `s3://KEY:SECRET@bucket` overrides the environment's credentials.
    """
    links, options = [], {}
    for link in url.split("::") if "://[" not in url else [url]:  # an IPv6 address is no chain
        protocol = link.partition("://")[0] if "://" in link or not url.endswith(link) else "file"
        _require_driver(protocol, url, key)
        options[protocol] = {"use_listings_cache": False, "skip_instance_cache": True}
        if protocol in _S3:
            link, user, password = split_login(link)
            options[protocol] |= _s3_options(protocol, user, password)
        links.append(link)
    with explaining_store_errors(url, key):
        return fsspec.url_to_fs("::".join(links), **(options if len(links) > 1 else options[protocol]))


def _s3_options(protocol: str, user: str, password: str) -> dict[str, Any]:
    configured = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
    return {"config_kwargs": _S3_CLIENT | configured, **({"key": user, "secret": password} if user else {})}


def _require_driver(protocol: str, url: str, key: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise ConfigError(
            f"{key}={without_credentials(url)}: fsspec knows no protocol {protocol!r}; "
            "correct it (s3, gs, az, https, sftp...), or install the package that adds it"
        ) from None
    except ImportError as error:
        fix = f"pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else str(error).splitlines()[0]
        raise ConfigError(f"{key}={without_credentials(url)} needs a driver for {protocol}; {fix}") from None


@contextlib.contextmanager
def explaining_store_errors(url: str, key: str) -> Iterator[None]:
    """Raises StoreDownError for what may pass, NotInStoreError for what is missing, and else ConfigError.

    The driver's error is not chained, since a traceback would show the credentials in it.
    """
    try:
        yield
    except MegatronPPError:
        raise
    except Exception as error:
        raise _explained(error, url, key) from None


def _explained(error: Exception, url: str, key: str) -> MegatronPPError:
    # fsspec's HTTP driver raises FileNotFoundError for any failure, from the error that tells what happened.
    hides_its_cause = isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, KeyError)
    cause = (error.__cause__ or error) if hides_its_cause else error
    status = _http_status(cause) or _http_status(cause.__cause__)
    words = without_secrets(" ".join(str(cause).split()) or type(cause).__name__, url)
    named = f"{key}={without_credentials(url)}"
    if status in _DENIED_STATUSES or isinstance(cause, PermissionError) or _is_about_credentials(cause):
        return StoreRefusedError(
            f"{named} denies access ({words}); give credentials that it accepts, in the environment (for S3, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY) or in the URL, which config.yaml stores without them"
        )
    if status in _MISSING_STATUSES or isinstance(cause, FileNotFoundError):
        return NotInStoreError(f"{named} was not found ({words}); check the bucket and the path")
    if _may_pass(cause, status):
        return StoreDownError(f"{named} is not available ({words})", advice="check the store and the network")
    return StoreRefusedError(f"{named} cannot be used ({words}); check the URL, and what its store allows")


def _http_status(error: BaseException | None) -> int | None:
    """As botocore, aiohttp and gcsfs give it."""
    if type(error).__module__ == "aiohttp.http_exceptions":  # its parser has a code of 400 for a body that was cut off
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def _is_about_credentials(error: BaseException) -> bool:
    """By name, since drivers are optional and share no base class."""
    return type(error).__name__.startswith(("NoCredentials", "PartialCredentials", "Authentication"))


def _may_pass(error: BaseException, status: int | None) -> bool:
    if status is not None and status >= 400:
        # S3 reports a stalled upload as a bad request.
        return status >= 500 or status in _PASSING_STATUSES or "RequestTimeout" in str(error.__cause__)
    if isinstance(error, OSError):
        return error.errno not in _LASTING_ERRNOS
    is_misuse = isinstance(error, ValueError | TypeError | LookupError | NotImplementedError)
    return not is_misuse and type(error).__name__ != "ParamValidationError"
