"""The S3 driver: s3fs, plus what s3fs does not pass on, which is each byte's progress and the version of a range."""

import contextlib
import inspect
import time
from collections.abc import AsyncIterator
from typing import Any

import fsspec
from fsspec.asyn import sync
from fsspec.callbacks import Callback

from megatron_pp.storage.attempt import report_progress, stop_if_abandoned
from megatron_pp.storage.drivers import CHUNK_BYTES, BucketDriver, Entry, cut_reply
from megatron_pp.storage.faults import is_unexplained_refusal, needs_new_credentials
from megatron_pp.utils.urls import split_login

# `Store` retries by itself, and its caller should hear of an outage soon. s3fs bounds each connect and read.
_CLIENT = {"retries": {"total_max_attempts": 2, "mode": "standard"}, "max_pool_connections": 64}
_SENT_CHUNK_BYTES = 1 << 18
_BUFFERING_SECONDS = 1.0
_VERSION_MARK = "?versionId="


class S3Driver(BucketDriver):
    reports_every_byte = True

    @staticmethod
    def prepare(url: str) -> tuple[str, dict[str, Any]]:
        """Returns the URL without its login, and a session. `s3://KEY:SECRET@bucket` overrides the environment."""
        from aiobotocore.session import AioSession

        url, user, password = split_login(url)
        configured = fsspec.config.conf.get("s3", {})
        session = AioSession(profile=configured.get("profile"))
        # Some servers answer a range with the checksum of the whole object, which botocore would hold against it.
        session.set_config_variable("response_checksum_validation", "when_required")
        session.register("before-send.s3", _before_sending)
        session.register("after-call.s3", _after_a_reply)
        options = {"session": session, "config_kwargs": _CLIENT | configured.get("config_kwargs", {})}
        return url, options | ({"key": user, "secret": password} if user else {})

    def needs_new_client(self, error: Exception) -> bool:
        """Returns whether the credentials are at fault, since a client reads a credentials file only once."""
        return needs_new_credentials(error)

    def explain(self, error: Exception, path: str) -> None:
        """Repeats a refused HEAD request as a GET, whose reply has a body that says why it was refused."""
        if is_unexplained_refusal(error):
            bucket, key, _ = self.fs.split_path(path)
            if not key:
                self.fs.call_s3("list_objects_v2", Bucket=bucket, MaxKeys=1, **self.fs.req_kw)
                return
            with contextlib.suppress(FileNotFoundError):
                self.read_range(path, Entry(False, None, None), 0, 1)

    def path(self, name: str) -> str:
        path = super().path(name)
        if "/" in path.partition(_VERSION_MARK)[2]:
            raise ValueError(f"{_VERSION_MARK} names a version of one file, not a folder")
        return path

    def read(self, path: str) -> bytes:
        content, reply = self._get(path)
        # A reply that does not state its length ends like one that was cut.
        if "ContentLength" not in reply and len(content) < (self.entry(path).size or 0):
            raise cut_reply()
        return content

    def read_range(self, path: str, known: Entry, start: int, stop: int) -> tuple[bytes, Entry]:
        try:
            content, reply = self._get(path, Range=f"bytes={start}-{stop - 1}")
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") != "InvalidRange":
                raise
            return b"", known._replace(size=None)  # it has become shorter
        return content, Entry.of(reply | {"type": "file", "size": known.size})

    def _get(self, path: str, **options: str) -> tuple[bytes, dict[str, Any]]:
        bucket, key, version = self.fs.split_path(path)
        options |= self.fs.req_kw | ({"VersionId": version} if version else {})
        reply = self.fs.call_s3("get_object", Bucket=bucket, Key=key, **options)
        return sync(self.fs.loop, _receive, reply["Body"]), reply

    def _after_each_part(self) -> Callback:
        return Callback()  # the session's hooks report the same bytes, and sooner


async def _receive(body: Any) -> bytes:
    chunks = []
    try:
        while chunk := await body.read(CHUNK_BYTES):
            chunks.append(chunk)
            report_progress(len(chunk))
    finally:
        body.close()
    return b"".join(chunks)


def _before_sending(request: Any, event_name: str, **_: Any) -> None:
    if event_name.endswith(".AbortMultipartUpload"):  # an abandoned upload still removes its parts
        return
    stop_if_abandoned()
    if event_name.endswith((".PutObject", ".UploadPart")) and hasattr(request.body, "read"):
        request.body = _SentBody(request.body)


def _after_a_reply(http_response: Any, parsed: dict[str, Any], model: Any, **_: Any) -> None:
    """Counts each page of a listing, and each part of an upload or a copy, as progress."""
    if http_response.status_code >= 300:
        return
    if model.name.startswith("ListObject") and parsed.keys() <= {"ResponseMetadata", "EncodingType"}:
        raise cut_reply()  # botocore takes a reply with no body for an empty listing
    if model.name.startswith(("ListObject", "UploadPart")):
        report_progress(1)


class _SentBody:
    """The body of a request, which reports its progress as the connection takes it."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self.seek = body.seek  # botocore rewinds a body before it sends it again

    async def __aiter__(self) -> AsyncIterator[bytes]:
        start = time.monotonic()
        while chunk := await self._next_chunk():
            yield chunk
            # The first bytes only fill buffers, which they would do on the way to a frozen server too.
            report_progress(len(chunk) if time.monotonic() - start > _BUFFERING_SECONDS else 0)

    async def _next_chunk(self) -> bytes:
        chunk = self._body.read(_SENT_CHUNK_BYTES)
        return await chunk if inspect.isawaitable(chunk) else chunk
