"""Parses the URLs in settings and arguments, and keeps their credentials out of what is stored or shown.

Credentials are a URL's login, `user:password@`, and its query, where signatures go. They may hold any character, so
their end can be found only while the URL is still a value of its own, and no longer once it is part of a message.

1. Where a value comes in, `checked_url` percent-encodes its credentials, and `require_no_url` refuses a URL in place of
   a local path. A URL that can be read in two ways is refused, and only its protocol is shown.
2. From then on a URL has no space in its credentials, so `redacted` finds them in any message. The terminal's log and
   the printing of errors call it.
3. What is stored goes through `without_credentials`, and a value that a message quotes before it was checked goes
   through `refused_value`.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from megatron_pp.errors import ConfigError

HIDDEN = "***"
ENCODING_ADVICE = (
    "percent-encode the password and the signature (/ is %2F, @ is %40, a comma is %2C), "
    "or give the credentials in the environment"
)

_WEB = ("http", "https")
_BUCKETS = ("s3", "s3a", "gs", "gcs")  # these have no port
_STORES = (*_WEB, *_BUCKETS, "ftp", "sftp", "ssh")
_NAME_BEFORE_AT = ("abfs", "abfss", "az", "wasb", "wasbs", "sftp", "ssh")  # a container or an account, and no secret
# Their drivers would take credentials for a part of the path, and so put them into requests and the names of files.
_TAKE_NO_LOGIN = ("file", "local", "memory", "hf", "gs", "gcs")
_TAKE_NO_QUERY = (*_TAKE_NO_LOGIN, "s3", "s3a")

_WORD = r"[a-z0-9+.-]+"
_LINK_OF_A_CHAIN = rf"(?!(?:{'|'.join(_STORES)})://){_WORD}(?:://[^:?@\s]*)?::"
_START = re.compile(rf"(?<![a-z0-9+.-])(?:{_LINK_OF_A_CHAIN})*({_WORD})://", re.IGNORECASE)
_START_IN_A_PATH = re.compile(rf"\s*(?:{_WORD}::)*{_WORD}:/(?!/)", re.IGNORECASE)  # a Path keeps one slash of the two
_SURELY_A_HOST = re.compile(r"(?:\d+\.\d+\.\d+\.\d+|localhost|\[[0-9a-f:.]+\])(?::\d*)?|arn:aws[\w:-]*", re.IGNORECASE)
# Without a `=`, a question mark is a glob's.
_QUERY = re.compile(r"\?(?!versionId=[^&\s]*\Z)[^?/=\s]*=.*", re.DOTALL)
_CLOSING_MARKS = "'\".,:;)]}"
_UNENCODED = "!$%&'()*+,:;=@\"<>^`{|}"
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN(?:\Z|_)|PASSWORD|_KEY(?:_ID)?\Z|CONNECTION_STRING")
_SHORTEST_SECRET = 8  # a shorter value would match ordinary words


class _Url(NamedTuple):
    """These are the parts of a URL, which joined together are all of it."""

    start: str
    """The protocol and `://`, after any earlier links of a chain."""
    login: str
    """The `user:password@`, or an empty string."""
    address: str
    query: str
    """The query with its `?`, or an empty string."""


def is_url(path: str) -> bool:
    """Returns whether `path` is a URL, or an fsspec chain of them such as `simplecache::s3://bucket/key`."""
    return _START.match(path) is not None


def path_on_disk(place: str) -> Path | None:
    """Returns the path that a plain path or a `file://` URL names, with `~` expanded. Any other URL gives None."""
    path = place.removeprefix("file://")
    return None if is_url(path) else Path(path).expanduser()


def _split(start: re.Match[str]) -> _Url | None:
    """Splits the URL that runs from `start` to the end of the text. Returns None if it can be read in two ways."""
    rest = start.string[start.end() :]
    length = _length_of_login(start[1].lower(), rest)
    if length is None:
        return None
    query = found[0] if (found := _QUERY.search(rest, length)) else ""
    return _Url(start[0], rest[:length], rest[length:].removesuffix(query), query)


def _length_of_login(protocol: str, rest: str) -> int | None:
    """Returns the length of the login in `rest`, which follows `://`, or None if that is ambiguous.

    Unlike in RFC 3986, a password may hold a slash, as S3's secret keys do.
    """
    head = re.split(r"[/?#]", rest, maxsplit=1)[0]
    if _SURELY_A_HOST.fullmatch(head) or (protocol in _NAME_BEFORE_AT and ":" not in head.rsplit("@", 1)[0]):
        return 0
    if "@" not in rest:  # a password may have lost its end, to a shell or to the commas of a list
        no_port = r"\w" if protocol in _BUCKETS else r"(?!\d+\b)\S"
        return None if protocol in _STORES and re.match(rf"[^\s:\[]*:{no_port}", head) else 0
    if ":" not in head and "@" not in head:  # as in `host/name@version`
        return None if protocol in _WEB and not re.fullmatch(r"[\w.-]*", head) else 0
    first, last = rest.index("@"), rest.rindex("@")
    may_be_a_port = protocol not in _BUCKETS and re.fullmatch(r"[\w.-]+:\d*", head)
    return None if may_be_a_port or re.search(r"[/?#]", rest[first:last]) else last + 1


def _parts_of(url: str, key: str) -> _Url:
    start = _START.match(url)
    if start is None:
        return _Url("", "", url, "")
    if (parts := _split(start)) is None:
        raise ConfigError(
            f"cannot tell the credentials from the host and path in {key} ({without_credentials(url)})",
            advice=f"{ENCODING_ADVICE}. In a web address, write any other @ as %40",
            on_every_rank=True,
        )
    return parts


def checked_url(value: str, key: str) -> str:
    """Returns a URL with its credentials percent-encoded, or a local path as it is. `key` is what errors call it."""
    start = _START.match(value)
    if start is None:
        if _holds_a_url(value):
            problem = f"{key} is neither a URL nor a local path ({_shown(value)})"
            raise ConfigError(
                problem, advice="give a URL as a string that starts with its protocol and ://", on_every_rank=True
            )
        return value
    protocol = start[1].lower()
    url = _parts_of(value, key)
    for kind, part, protocols in ("login", url.login, _TAKE_NO_LOGIN), ("query", url.query, _TAKE_NO_QUERY):
        if part and protocol in protocols:
            problem = f"{key}={without_credentials(value)} has a {kind}, which {protocol} does not take"
            raise ConfigError(problem, advice="give the credentials in the environment", on_every_rank=True)
    return url.start + _encoded(url.login, _UNENCODED) + url.address + _encoded(url.query, f"{_UNENCODED}/?[]")


def _encoded(text: str, unencoded: str) -> str:
    """Percent-encodes `text`, and also any `::`, which fsspec would take for the end of a link in a chain."""
    return quote(text, safe=unencoded, errors="surrogateescape").replace("::", ":%3A")


def require_no_url(value: str | os.PathLike[str], key: str) -> None:
    """Refuses a URL, also one that has become a Path. `key` is the setting or argument that takes none."""
    if _holds_a_url(text := os.fspath(value)):
        raise ConfigError(
            f"{key} takes no URL, and got {_shown(text)}",
            advice="name a local path. Only token files, init_from, branch_from and the mirror may be at URLs",
            on_every_rank=True,
        )


def local_path(value: str | os.PathLike[str], key: str) -> Path:
    """Returns the path with `~` expanded, and refuses a URL. `key` is what the error calls it."""
    require_no_url(value, key)
    return Path(value).expanduser()


def _holds_a_url(text: str) -> bool:
    """Returns whether `text` holds a URL, even with one slash, unless it names a real folder such as `s3:`."""
    return "://" in text or (_START_IN_A_PATH.match(text) is not None and not os.path.exists(text))


def _shown(text: str) -> str:
    return argument_without_credentials(_with_both_slashes(text))


def _with_both_slashes(text: str) -> str:
    start = _START_IN_A_PATH.match(text)
    return f"{start[0]}/{text[start.end() :]}" if start else text


def split_login(url: str) -> tuple[str, str, str]:
    """Returns the URL without its `user:password@`, the user, and the password."""
    parts = _parts_of(url, "a URL")
    user, _, password = parts.login.removesuffix("@").partition(":")
    return parts.start + parts.address + parts.query, unquote(user), unquote(password)


def credentials_of(url: str) -> tuple[str, str]:
    """Returns the URL's login and its query, as they are written. Either may be empty."""
    parts = _parts_of(url, "a URL")
    return parts.login, parts.query


def without_credentials(value: Any) -> Any:
    """Returns a copy of a string, or of nested lists and dicts, whose URLs have no login and no query.

    A string whose first word holds a URL is taken for a value or a `key=value`, and any other for a message.
    """

    def clean(text: str) -> str:
        return argument_without_credentials(text) if "://" in text.split(maxsplit=1)[0] else redacted(text)

    return _cleaned(value, clean)


def refused_value(value: Any) -> Any:
    """Returns `value` without credentials, for an error that quotes it. Any URL in it may run to its string's end."""
    return _cleaned(value, argument_without_credentials)


def _cleaned(value: Any, clean: Callable[[str], str]) -> Any:
    """Applies `clean` to each string in `value` that holds a URL."""
    if isinstance(value, dict):
        return {_cleaned(key, clean): _cleaned(item, clean) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, clean) for item in value]
    if type(value) is tuple:
        return tuple(_cleaned(item, clean) for item in value)
    if isinstance(value, str | Path) and _START_IN_A_PATH.match(text := str(value)):
        return value if _shown(text) == _with_both_slashes(text) else _shown(text)
    if not isinstance(value, str) or "://" not in value:
        return value
    return clean(value)


def argument_without_credentials(text: str) -> str:
    """Returns typed text without credentials. Any URL in it may run to its end, through spaces, quotes and commas."""
    kept = ""
    while start := _START.search(text):
        kept += text[: start.end()]
        url = _split(start)
        text = url.address if url else HIDDEN
    return kept + text


def redacted(message: str) -> str:
    """Returns a message without the credentials of its URLs, each of which ends at a space."""

    def redact(word: re.Match[str]) -> str:
        body = word[0].rstrip(_CLOSING_MARKS)
        return argument_without_credentials(body) + word[0][len(body) :] if "://" in body else word[0]

    return re.sub(r"\S+", redact, message) if "://" in message else message


def without_secrets(text: str, url: str) -> str:
    """Returns a storage driver's message without the credentials of `url` or the environment, even outside a URL."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    login = ""
    if start := _START.match(url):
        parts = _split(start) or _Url(start[0], url[start.end() :], "", "")
        secrets += [pair.partition("=")[2] for pair in parts.query.split("&")]
        login = parts.login.removesuffix("@")
    secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    # A driver that takes the login for a part of the path cuts it at each slash.
    secrets += [part for part in (login, *re.split("[:/]", login)) if len(part) >= _SHORTEST_SECRET // 2]
    text = redacted(text)
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
