"""Tells a URL from a local path, and lets the one stand in for the other."""

import errno
import io
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

from confser.errors import CheckpointError

if TYPE_CHECKING:
    from confser.remote.bucket import Bucket

T = TypeVar("T")
FilePath = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

_SCHEMES = ("s3", "gs", "az")
# `Path` leaves one slash of the two. A single letter is a drive.
_LIKE_A_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://|(s3a?|gc?s|az|abfss?|hdfs|https?):/")
_BUFFER_BYTES = 1 << 20


class Url(str):
    """A place in a bucket, such as `"s3://bucket/run"`, with the options that reach it.

    It is that text, and has the methods of a `Path` that name and read files. Those that ask the service
    report a failure as an `OSError`.

    Args:
        url: It starts with `s3://`, `gs://` or `az://`.
        storage_options: How to reach the bucket. URLs that are made from this one keep them, but they are
            never printed, pickled or saved.

    Raises:
        CheckpointError: The URL has another scheme, a password, a `?`, a backslash, or `.` or `..` as a part.

    Examples:
        >>> url = cs.Url("s3://my-bucket/runs") / "a.h5"
        >>> url.name, url.parent
        ('a.h5', 's3://my-bucket/runs')
    """

    scheme: str
    """One of `"s3"`, `"gs"` and `"az"`."""
    bucket_name: str
    """The part between the scheme and the next slash."""
    key: str
    """The path within the bucket."""
    _options: StorageOptions

    def __new__(cls, url: str, storage_options: StorageOptions | None = None) -> "Url":
        # No message repeats the text, which may hold a password.
        scheme, _, rest = url.partition("://")
        if scheme not in _SCHEMES:
            raise CheckpointError("a URL starts with s3://, gs:// or az://")
        bucket, *parts = rest.split("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or "?" in rest:
            raise CheckpointError(
                f"a URL is {scheme}://BUCKET/PATH, with no password and no query; give credentials in the "
                "environment or in storage_options"
            )
        if {".", ".."} & set(parts) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", rest):
            raise CheckpointError("the path of a URL is plain text, with no '.' or '..' between its slashes")
        if "\\" in rest:
            # Some services store it as a slash, and then list the folder as empty.
            raise CheckpointError("the path of a URL has no backslash; join its parts with '/'")
        if not isinstance(storage_options, Mapping | None):
            raise CheckpointError(f"storage_options is a dict, not a {type(storage_options).__name__}")
        parts = [part for part in parts if part]
        self = super().__new__(cls, "/".join([f"{scheme}://{bucket}", *parts]))
        self.scheme, self.bucket_name, self.key = scheme, bucket, "/".join(parts)
        self._options = dict(getattr(url, "_options", {}) if storage_options is None else storage_options)
        return self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __copy__(self) -> "Url":
        return self

    def __deepcopy__(self, memo: object) -> "Url":
        return self

    @property
    def bucket(self) -> "Bucket":
        """For confser's own use: the client that reaches the bucket."""
        from confser.remote.clients import bucket_for

        return bucket_for(self.scheme, self.bucket_name, self._options)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}", self._options)

    @cached_property
    def parent(self) -> "Url":
        """The folder that it lies in. That of a bucket is the bucket itself."""
        return Url(f"{self.scheme}://{self.bucket_name}/{self.key.rpartition('/')[0]}", self._options)

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        """Its name without the suffix."""
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        """The extension of its name, such as `".h5"`."""
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> "Url":
        """The URL with another name in the same folder."""
        return self.parent / name

    def absolute(self) -> "Url":
        """The URL itself, which is always absolute."""
        return self

    def is_symlink(self) -> bool:
        """False, since a bucket has no links."""
        return False

    def is_file(self) -> bool:
        """Whether an object has this name."""
        return bool(self.key) and self._ask(self.bucket.head) is not None

    def is_dir(self) -> bool:
        """Whether it is the bucket itself, or there are objects below it and no content under its name."""
        if not self.key:
            return True
        with suppress(PermissionError):  # A role may have no rights but to what lies below a folder.
            if (found := self._ask(self.bucket.head)) and found.size:
                return False
        return self._ask(self.bucket.has_below)

    def exists(self) -> bool:
        """Whether it is a file or a folder."""
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["Url"]:
        """The files and folders directly in it."""
        return (self / name for name in self._ask(self.bucket.list))

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Those of `iterdir` whose names match an `fnmatch` pattern."""
        return (each for each in self.iterdir() if fnmatchcase(each.name, pattern))

    def stat(self) -> os.stat_result:
        """The object's size and the time of its last change, as `st_size` and `st_mtime`."""
        if (found := self._ask(self.bucket.head)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return os.stat_result((stat.S_IFREG | 0o644, 0, 0, 1, 0, 0, found.size, *[int(found.modified)] * 3))

    def open(self, mode: str = "r", **text_options: Any) -> IO[Any]:
        """For reading, as "r" or "rb". It fetches the ranges that are read, all of one version."""
        from confser.remote.files import ObjectFile

        if mode not in ("r", "rb"):
            raise ValueError(f"a URL is opened only for reading, not with {mode!r}")
        file = io.BufferedReader(ObjectFile(self.bucket, self.key, str(self)), _BUFFER_BYTES)
        return file if mode == "rb" else io.TextIOWrapper(file, **text_options)

    def read_bytes(self) -> bytes:
        """Download the whole object."""
        with self.open("rb") as file:
            return bytes(file.read())

    def _ask(self, call: Callable[[str], T]) -> T:
        try:
            return call(self.key)
        except OSError as error:
            error.filename = str(self)
            raise


def as_url(path: FilePath) -> Url | None:
    """None for a local path. Whatever else looks like a URL is refused, and never taken for one."""
    if isinstance(path, Url):
        return path
    text = os.fsdecode(path)
    if not (match := _LIKE_A_URL.match(text)):
        return None
    if match[1] in _SCHEMES:
        return Url(text)
    if match[2] in _SCHEMES:
        raise CheckpointError(
            f"{match[2]}:/ lacks a slash, as a URL does after pathlib.Path; pass it as text"
        )
    raise CheckpointError(
        f"{match[1] or match[2]}:// is a URL of a kind that confser does not take; those are s3, gs and az"
    )


def as_path(path: FilePath) -> Path:
    """A `Path`, or the `Url` that stands in for one."""
    return cast(Path, as_url(path)) or Path(path)


def with_options(file: T, storage_options: StorageOptions | None) -> T:
    """A URL takes the options. Anything else needs none, so a script runs with either."""
    if storage_options is not None and isinstance(file, str | os.PathLike) and (url := as_url(file)):
        return cast(T, Url(url, storage_options))
    return file
