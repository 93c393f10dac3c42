"""The archives that clients have uploaded, which are kept until newer ones need the room."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator

from skate._jobs import archives
from skate._jobs.submission import UPLOADED, is_upload

KEPT_BYTES = 4 * 1024**3

_NAME = re.compile(r"\w[\w.+!-]{0,200}\.(zip|whl)", re.ASCII)
_NAMED_FOR_CONTENT = re.compile(r"_ray_pkg_[0-9a-f]+\.zip")


class Uploads:
    def __init__(self, folder: str, kept_bytes: int = KEPT_BYTES) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os.mkdir(folder, 0o700)
        self._folder, self._kept_bytes = folder, kept_bytes
        self._sizes: dict[str, int] = {}
        """By name, with the least recently used first."""

    def can_reuse(self, name: str) -> bool:
        """A wheel keeps its name when its code changes, so only a name that is a hash can vouch for the content."""
        return bool(_NAMED_FOR_CONTENT.fullmatch(name)) and self._touch(name)

    async def store(self, name: str, chunks: AsyncIterator[bytes]) -> None:
        if not _NAME.fullmatch(name):
            raise ValueError(f"An upload must be a .zip or .whl file with a plain name, not {name!r}.")
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            with open(f"{scratch}/draft", "wb") as draft:
                async for chunk in chunks:
                    draft.write(chunk)
            await asyncio.to_thread(archives.check, draft.name)
            os.replace(draft.name, f"{self._folder}/{name}")
        self._sizes.pop(name, None)
        self._sizes[name] = os.path.getsize(f"{self._folder}/{name}")
        while sum(self._sizes.values()) > self._kept_bytes:
            del self._sizes[oldest := next(iter(self._sizes))]
            os.unlink(f"{self._folder}/{oldest}")

    def path(self, key: str, source: str) -> str:
        """The file of what a `runtime_env` names."""
        if not is_upload(source):
            raise ValueError(
                f"{key} is {source!r}, but the head takes only uploads. JobSubmissionClient and `skate job submit` "
                f"make them, or PUT a zip file to /api/packages/gcs/NAME and give {UPLOADED}NAME."
            )
        if not self._touch(name := source.removeprefix(UPLOADED)):
            raise ValueError(f"{key} is {source!r}, which the head does not have. Upload it again.")
        return f"{self._folder}/{name}"

    def _touch(self, name: str) -> bool:
        if name in self._sizes:
            self._sizes[name] = self._sizes.pop(name)
        return name in self._sizes
