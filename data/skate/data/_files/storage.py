"""Where files live: the local disk, or any file system that Arrow can reach."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

import pyarrow.fs as arrow

import skate
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

T = TypeVar("T")
R = TypeVar("R")

_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_ANONYMOUS_OPTIONS = ("region", "endpoint_override", "scheme")
_environment = threading.Lock()


@dataclass(frozen=True)
class Storage:
    given: Any = field(default=None, hash=False)
    anonymous: tuple[tuple[str, str], ...] = ()
    """The options of an S3 client without credentials, which each process makes for itself."""
    is_pinned: bool = False
    """Whether it is the disk of the caller's node alone."""

    @property
    def is_local(self) -> bool:
        return self.given is None and not self.anonymous

    @property
    def is_object_store(self) -> bool:
        """Whether files appear whole, and cannot be renamed."""
        files = self.files
        while isinstance(files, arrow.SubTreeFileSystem):
            files = files.base_fs
        return bool(re.search(r"\b(s3a?|gcs|gs)\b", files.type_name))

    @property
    def files(self) -> Any:
        return _anonymous_s3(self.anonymous) if self.anonymous else self.given or arrow.LocalFileSystem()

    def placement(self) -> dict[str, Any]:
        """The options of tasks that use it."""
        if not self.is_pinned:
            return {}
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(skate.get_runtime_context().get_node_id(), False)}

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Requests to a server overlap."""
        if self.is_local:
            return list(map(function, items))
        with ThreadPoolExecutor(16) as threads:
            return list(threads.map(function, items))


def locate(location: Any, filesystem: Any = None) -> tuple[Storage, str]:
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise TypeError(f"A path must be a string or a Path that is not empty, not {location!r}.")
    scheme, is_uri, rest = text.partition("://")
    if filesystem is not None and not isinstance(filesystem, arrow.LocalFileSystem):
        return Storage(_as_arrow(filesystem)), (rest.removeprefix("anonymous@") if is_uri else text).rstrip("/")
    if not is_uri or scheme in ("file", "local"):
        path = os.path.abspath(os.path.expanduser(rest if is_uri else text))
        return Storage(is_pinned=bool(is_uri) and scheme == "local"), path
    bucket, _, key = rest.partition("?")[0].partition("/")
    query = urlsplit(text, allow_fragments=False).query
    if scheme == "s3" and bucket.startswith("anonymous@"):
        bucket = bucket.removeprefix("anonymous@")
        return Storage(anonymous=_anonymous_options(bucket, query)), f"{bucket}/{key}".rstrip("/")
    # The key is kept out of the URI, where a space or a percent sign would be misread.
    files, root = arrow.FileSystem.from_uri(f"{scheme}://{bucket}/" + (f"?{query}" if query else ""))
    return Storage(files), f"{root.rstrip('/')}/{key}".rstrip("/")


def _as_arrow(filesystem: Any) -> Any:
    if isinstance(filesystem, arrow.FileSystem):
        return filesystem
    if not hasattr(filesystem, "protocol"):
        raise TypeError(f"filesystem must be one of pyarrow.fs or of fsspec, not {filesystem!r}.")
    return arrow.PyFileSystem(arrow.FSSpecHandler(filesystem))


def _anonymous_options(bucket: str, query: str) -> tuple[tuple[str, str], ...]:
    options = dict(parse_qsl(query))
    if unknown := options.keys() - _ANONYMOUS_OPTIONS:
        raise ValueError(f"An anonymous S3 URI takes {', '.join(_ANONYMOUS_OPTIONS)}, not {sorted(unknown)}.")
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options.setdefault("endpoint_override", endpoint)
    if "region" not in options and "endpoint_override" in options:
        options["region"] = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    elif "region" not in options:
        options["region"] = _without_metadata(lambda: arrow.resolve_s3_region(bucket))
    return tuple(sorted(options.items()))


@functools.lru_cache(maxsize=16)
def _anonymous_s3(options: tuple[tuple[str, str], ...]) -> Any:
    return _without_metadata(lambda: arrow.S3FileSystem(anonymous=True, **dict(options)))


def _without_metadata(make: Callable[[], T]) -> T:
    """A new S3 client would ask the cloud's metadata service for a region, even one that has been told it."""
    with _environment:
        before, os.environ[_NO_METADATA] = os.environ.get(_NO_METADATA), "true"
        try:
            return make()
        finally:
            if before is None:
                del os.environ[_NO_METADATA]
            else:
                os.environ[_NO_METADATA] = before
