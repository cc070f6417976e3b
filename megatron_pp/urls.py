"""URLs of object stores in a config, and keeping their credentials out of what is stored or shown."""

import os
import re
from typing import Any
from urllib.parse import unquote

_PROTOCOL = r"[a-z][a-z0-9+.-]*"
_URL = re.compile(rf"(?:{_PROTOCOL}::)*{_PROTOCOL}://", re.IGNORECASE)
# A password may hold a slash, as S3's secret keys do. `host:8080/name@version` and `[::1]:80/a@b` hold none.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@\[]*:(?!\d+/|:)(?:(?!://)[^\s@])*@)?(?:[^/\s]*@)?")
# Before the @ stands a container or an account's name, which is part of the address.
_NAME_IN_ADDRESS = re.compile(r"(?:abfss?|az|wasbs?|sftp|ssh)://[^:@]*@\Z", re.IGNORECASE)
# Without a `=`, a question mark is a glob's.
_QUERY = re.compile(r"(://[^\s?'\"]*)\?(?!versionId=[^&\s]*(?:\s|\Z))([^\s='\"/]*=(?:(?!::)[^\s'\"])*)")
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN(?:\Z|_)|PASSWORD|_KEY(?:_ID)?\Z|CONNECTION_STRING")
_SHORTEST_SECRET = 8  # a shorter value would match ordinary words


def is_url(path: str) -> bool:
    """Also true of a chain, such as `simplecache::s3://bucket/key`."""
    return _URL.match(path) is not None


def without_credentials(value: Any) -> Any:
    """A copy of a text, or of nested lists and dicts, whose URLs have no login and no query, where signatures go."""
    if isinstance(value, dict):
        return {key: without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    if not isinstance(value, str) or "://" not in value:
        return value
    return _QUERY.sub(r"\1", _LOGIN.sub(_name_in_address, value))


def _name_in_address(login: re.Match[str]) -> str:
    return login[0] if _NAME_IN_ADDRESS.search(login.string, 0, login.end()) else ""


def split_login(url: str) -> tuple[str, str, str]:
    """The URL without its `user:password@`, the user, and the password. It must not be a chain."""
    login = _LOGIN.search(url)
    if login is None:
        return url, "", ""
    user, _, password = login[0].removesuffix("@").partition(":")
    return url[: login.start()] + url[login.end() :], unquote(user), unquote(password)


def without_secrets(text: str, url: str) -> str:
    """For a driver's message, which may quote the credentials of `url`, or the environment's, outside any URL."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    secrets += [pair.partition("=")[2] for _, query in _QUERY.findall(url) for pair in query.split("&")]
    secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    for login in filter(None, (login.removesuffix("@") for login in _LOGIN.findall(url))):
        # A driver that takes the login for a part of the path cuts it at each slash.
        secrets += [login, *(part for part in re.split("[:/]", login) if len(part) >= _SHORTEST_SECRET // 2)]
    text = without_credentials(text)
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
