"""Has a worker import the version of each module that the rest of its program has."""

from __future__ import annotations

import contextlib

from skate import _sources
from skate._wire.messages import PinSource
from skate._worker.engine import WorkerEngine
from skate.exceptions import RaySystemError


def install(engine: WorkerEngine, shipped: list[str]) -> None:
    """`shipped` are the job's own copies of folders, which no editor changes."""
    version, copies, seen = engine.setup.env.code_version, tuple(shipped), set[str]()

    def choose(path: str, source: bytes) -> bytes:
        if version and path not in seen and not path.startswith(copies):
            seen.add(path)  # a task that reloads the module means to read the file
            with contextlib.suppress(RaySystemError):  # a forked child cannot ask
                pinned: bytes | None = engine.link.ask(PinSource(version, path, source))
                return source if pinned is None else pinned
        return source

    _sources.choose = choose
    _sources.news.clear()
