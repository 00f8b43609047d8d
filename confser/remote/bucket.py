"""The calls that confser makes on a bucket. obstore signs and retries them; a failure is an `OSError`."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from obstore import exceptions

T = TypeVar("T")

_STATUS = re.compile(r"status code: (([0-9]{3})[^:]*)")
_MEANINGS = {
    "401": (errno.EACCES, "access is denied"),
    "403": (errno.EACCES, "access is denied"),
    "404": (errno.ENOENT, "it is not there"),
    "416": (errno.ERANGE, "it has no such bytes"),
}
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_SHORTEST_SECRET = 6

# obstore's threads start with its first request, and a forked child would wait for them forever.
_requesting_process: int | None = None


class Version(NamedTuple):
    """S3 and Azure compare the first, and Google the second."""

    e_tag: str | None
    version: str | None


class Stored(NamedTuple):
    size: int
    version: Version
    modified: float


class ChangedError(OSError):
    """An object is no longer of the version that a call asked for."""


class Bucket:
    def __init__(self, client: Any, secrets: Sequence[str]) -> None:
        self._client, self._secrets = client, secrets

    def head(self, key: str) -> Stored | None:
        """None also if the bucket is missing, which only a listing or a read can tell."""
        with suppress(FileNotFoundError):
            return _stored(self._call(lambda: self._client.head(key)))
        return None

    def list(self, folder: str) -> dict[str, Stored | None]:
        """All pages of it. A subfolder has None."""
        found = self._listing(lambda: self._client.list_with_delimiter(folder or None))
        start = len(folder) + bool(folder)
        entries: dict[str, Stored | None] = {prefix[start:]: None for prefix in found["common_prefixes"]}
        entries |= {each["path"][start:]: _stored(each) for each in found["objects"]}
        entries.pop("", None)  # The empty object with which a console makes a folder.
        return entries

    def has_below(self, folder: str) -> bool:
        return bool(self._listing(lambda: next(self._client.list(folder, chunk_size=1), None)))

    def start_of(self, key: str, size: int) -> tuple[Stored, memoryview]:
        """An object's description and its first bytes, in one request."""
        try:
            return self._get(key, {"range": (0, size)})
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
        return self._get(key, {})  # It is empty.

    def read(self, key: str, version: Version, start: int, stop: int) -> memoryview:
        found, data = self._get(key, {"range": (start, stop), "if_match": version.e_tag})
        if found.version.e_tag != version.e_tag or len(data) != stop - start:
            raise ChangedError(errno.ESTALE, "it was replaced while it was read")
        return data

    def put(self, key: str, data: bytes, only_if: Version | str | None = None) -> Version:
        """In one request. `only_if` is "absent", or the version to replace."""
        mode: Any = "create" if only_if else "overwrite"
        if isinstance(only_if, Version):
            mode = {name: value for name, value in only_if._asdict().items() if value}
        result = self._call(lambda: self._client.put(key, data, mode=mode, use_multipart=False))
        return Version(result["e_tag"], result["version"])

    def put_in_parts(self, key: str, pieces: Iterable[bytes], part_bytes: int, at_once: int) -> None:
        """If `pieces` raises, the upload is aborted. It runs inside obstore, and so must not call it."""
        self._call(lambda: self._client.put(key, pieces, chunk_size=part_bytes, max_concurrency=at_once))

    def copy(self, key: str, new_key: str) -> None:
        self._call(lambda: self._client.copy(key, new_key))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda: self._client.delete(key))

    def _listing(self, request: Callable[[], T]) -> T:
        """A folder that is not there has an empty listing, so "not found" means more than that."""
        try:
            return self._call(request)
        except FileNotFoundError:
            raise OSError(errno.ENXIO, "there is no such bucket (404 Not Found)") from None

    def _get(self, key: str, options: dict[str, Any]) -> tuple[Stored, memoryview]:
        def get() -> tuple[Stored, memoryview]:
            result = self._client.get(key, options=options)
            return _stored(result.meta), memoryview(result.bytes())

        return self._call(get)

    def _call(self, request: Callable[[], T]) -> T:
        global _requesting_process
        _requesting_process = _requesting_process or os.getpid()
        if _requesting_process != os.getpid():
            raise OSError(
                errno.ENOTSUP,
                "obstore does not work in a process that was forked after its parent had used a bucket; "
                'start it with "spawn" or "forkserver"',
            )
        try:
            return request()
        except (exceptions.BaseError, OSError, ValueError) as error:
            failure = self._translated(error)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which no module exports.
                raise
            failure = OSError(
                errno.EINVAL,
                "obstore cannot make the request; does the endpoint lack its http:// or https://, "
                "or has a key or a token a line break in it?",
            )
        raise failure  # Out here it has no context, whose text may hold credentials.

    def _translated(self, error: Exception) -> OSError:
        if isinstance(error, exceptions.AlreadyExistsError):
            return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        if isinstance(error, exceptions.PreconditionError):
            return ChangedError(errno.ESTALE, "it was replaced while it was read")
        text = str(error).partition("\n\nDebug source")[0]
        if not (status := _STATUS.search(text)):
            return OSError(errno.EIO, f"the service is out of reach: {explained(error, self._secrets)}")
        # Of an answer only its code is repeated. The rest may quote the request, with its key and token.
        code = re.search(r"<Code>([\w.]{1,60})</Code>", text)
        number, meaning = _MEANINGS.get(status[2], (errno.EIO, "the service failed"))
        if code and code[1] in _NO_BUCKET:
            number, meaning = errno.ENXIO, "there is no such bucket"
        return OSError(number, f"{meaning} ({status[1]}{f', {code[1]}' if code else ''})")


def explained(error: Exception, secrets: Iterable[str]) -> str:
    """obstore's message, without credentials, and without what a URL in it may carry."""
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", str(error).partition("\n")[0])
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _stored(meta: Any) -> Stored:
    return Stored(meta["size"], Version(meta["e_tag"], meta["version"]), meta["last_modified"].timestamp())
