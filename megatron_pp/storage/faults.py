"""The one classifier of storage errors: local or remote, and transient or permanent.

A local fault stays the OSError that it is, and `is_transient` reads its errno. A store's fault becomes a StoreError,
whose class tells its kind. fsspec's drivers are optional and share no exception classes, so theirs are recognized by
their fields and names. Any error that is not known to be permanent counts as transient, since a connection can break
in more ways than can be listed.
"""

import contextlib
import errno
import json
from collections.abc import Iterator

from megatron_pp.errors import MegatronPPError, NotInStoreError, StoreDownError, StoreError, StoreRefusedError
from megatron_pp.utils.urls import without_credentials, without_secrets

_PERMANENT_ERRNOS = {
    errno.EACCES,
    errno.EEXIST,
    errno.EFBIG,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.EPERM,
}
_DENIED_STATUSES = {401, 403}
_MISSING_STATUSES = {404, 410}
_TRANSIENT_STATUSES = {408, 409, 425, 429}
_EXPIRED_S3_CODES = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
_TRANSIENT_S3_CODES = _EXPIRED_S3_CODES | {
    "BadDigest",
    "IncompleteBody",
    "NoSuchUpload",  # the reply to an upload's last request was lost, and the driver sent that request again
    "RequestTimeTooSkewed",
    "RequestTimeout",
    "XAmzContentSHA256Mismatch",
}
"""The codes that S3 sends with a status that otherwise means a permanent refusal."""
_BROKEN_REPLIES = {"ChunkedEncodingError", "ReadError", "ReadTimeout", "RemoteProtocolError"}  # of requests and httpx


def is_transient(error: BaseException | None) -> bool:
    """Returns whether a retry may help: after an outage, EIO, ESTALE, a full disk and the like, or what they caused."""
    if isinstance(error, MegatronPPError):
        return error.is_transient or is_transient(error.__cause__)
    return isinstance(error, OSError) and error.errno is not None and error.errno not in _PERMANENT_ERRNOS


class LocalFault(Exception):
    """Carries an OSError of this machine's disk past the code that blames a store, and past its retries."""

    def __init__(self, error: OSError) -> None:
        self.error = error


@contextlib.contextmanager
def on_local_disk() -> Iterator[None]:
    """Marks the body's OSErrors as local. A caller must unwrap them with `raising_local_faults`."""
    try:
        yield
    except OSError as error:
        raise LocalFault(error) from None


@contextlib.contextmanager
def raising_local_faults() -> Iterator[None]:
    """Unwraps a `LocalFault` from the body, and raises its OSError."""
    try:
        yield
    except LocalFault as fault:
        raise fault.error from None


def as_store_error(error: Exception, url: str, key: str, has_answered: bool) -> StoreError:
    """Translates a driver's error. Raise the result `from None`, since the driver's traceback may show credentials.

    If the store `has_answered` before, credentials that are absent now are being renewed.
    """
    # The HTTP and Hugging Face drivers raise FileNotFoundError for any failure, from the error that tells what it was.
    hides_its_cause = isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, KeyError)
    cause = (error.__cause__ or error) if hides_its_cause else error
    status = _http_status(cause)
    words = without_secrets(" ".join(str(cause).split()) or type(cause).__name__, url)
    named = f"{key}={without_credentials(url)}"
    outage = StoreDownError(f"{named} is not available ({words})", advice="check the store and the network")

    if _s3_code(cause) in _EXPIRED_S3_CODES or (has_answered and _lacks_credentials(cause)):
        return StoreDownError(f"the credentials for {named} have expired ({words})", advice="renew them")
    if _s3_code(cause) in _TRANSIENT_S3_CODES or is_unexplained_refusal(cause) or _is_cut_reply(cause):
        return outage
    if status in _DENIED_STATUSES or isinstance(cause, PermissionError) or _lacks_credentials(cause):
        return StoreRefusedError(f"{named} denies access ({words})", advice=_how_to_get_access(url))
    if status in _MISSING_STATUSES or isinstance(cause, FileNotFoundError):
        return NotInStoreError(f"{named} was not found ({words})", advice="check the bucket and the path")
    if _is_permanent(cause, status):
        return StoreRefusedError(f"{named} cannot be used ({words})", advice="check the URL, and what its store allows")
    return outage


def broke_off(error: BaseException) -> bool:
    """Returns whether a server was reached, and its reply was a transient fault or was cut.

    Being offline is neither.
    """
    if (status := _http_status(error)) is not None:
        return not _is_permanent(error, status)
    return any(type(link).__name__ in _BROKEN_REPLIES for link in _with_causes(error))


def needs_new_credentials(error: BaseException) -> bool:
    return _s3_code(error) in _EXPIRED_S3_CODES or _lacks_credentials(error)


def is_unexplained_refusal(error: BaseException) -> bool:
    """Returns whether S3 refused a HEAD request. That reply has no body to tell expired credentials from wrong ones."""
    is_head = any(getattr(link, "operation_name", "").startswith("Head") for link in _with_causes(error))
    return is_head and _http_status(error) in (400, 403)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _s3_code(error: BaseException) -> str | None:
    for link in _with_causes(error):
        if isinstance(response := getattr(link, "response", None), dict):
            return response.get("Error", {}).get("Code")
    return None


def _http_status(error: BaseException) -> int | None:
    for link in _with_causes(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if type(link) is OSError and str(link).startswith("Forbidden: "):  # all that gcsfs keeps of a 403
            return 403
        # In turn: huggingface_hub and Azure, aiohttp, and gcsfs.
        for holder, field in (response, "status_code"), (link, "status"), (link, "code"):
            if isinstance(status := getattr(holder, field, None), int):
                return status
    return None


def _is_cut_reply(error: BaseException) -> bool:
    """Returns whether a reply was truncated. aiohttp gives it a status of 400, and a JSON parser raises ValueError."""
    from_aiohttp = any(type(link).__module__ == "aiohttp.http_exceptions" for link in _with_causes(error))
    return from_aiohttp or isinstance(error, json.JSONDecodeError)


def _lacks_credentials(error: BaseException) -> bool:
    name = type(error).__name__
    is_from_gcsfs = name == "HttpError" and _http_status(error) == 401
    return is_from_gcsfs or name.startswith(("NoCredentials", "PartialCredentials", "Authentication"))


def _is_permanent(error: BaseException, status: int | None) -> bool:
    if status is not None and status >= 400:
        return status < 500 and status not in _TRANSIENT_STATUSES
    if isinstance(error, OSError):
        # The errno of a library's own subclass, such as ssl's, is not the system's.
        return type(error).__module__ == "builtins" and error.errno in {*_PERMANENT_ERRNOS, errno.EROFS}
    is_misuse = isinstance(error, ValueError | TypeError | LookupError | NotImplementedError)
    return is_misuse or type(error).__name__ in ("ParamValidationError", "ProfileNotFound")


def _how_to_get_access(url: str) -> str:
    if url.startswith("hf://"):
        return "check the name, set HF_TOKEN and, if the repository is gated, accept its terms on the hub"
    if url.startswith(("gs://", "gcs://")):
        return "set GOOGLE_APPLICATION_CREDENTIALS to an account that has a role on the bucket"
    return (
        "give credentials that it accepts, in the environment (for S3, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY) "
        "or in the URL, which config.yaml stores without them"
    )
