"""Has a worker import the version of each module that the rest of its program has."""

from __future__ import annotations

import contextlib

from skate import _sources
from skate._wire.messages import PinSource
from skate._worker.engine import WorkerEngine
from skate.exceptions import RaySystemError


def install(engine: WorkerEngine, shipped: list[str]) -> None:
    """`shipped` are the job's own copies of folders, which no editor changes."""
    env, copies = engine.setup.env, tuple(shipped)
    version = dict(env.env_vars).get("SKATE_CODE_VERSION") or env.code_version
    first_seen: dict[str, int] = {}

    def choose(path: str, source: bytes, is_reload: bool) -> bytes:
        # A task that reloads a module, or rewrites it and imports it again, means to read the file.
        is_rewritten = first_seen.setdefault(path, hash(source)) != hash(source)
        if not (is_reload or is_rewritten or path.startswith(copies)):
            with contextlib.suppress(RaySystemError):  # a forked child cannot ask
                pinned: bytes | None = engine.link.ask(PinSource(version, path, source))
                return source if pinned is None else pinned
        return source

    _sources.choose = choose
    _sources.news.clear()
