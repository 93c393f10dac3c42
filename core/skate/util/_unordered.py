"""Results in the order that they finish."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import skate
from skate._checks import is_count
from skate.remote_function import RemoteFunction


def as_completed(
    refs: Iterable[skate.ObjectRef[Any]], *, chunk_size: int = 10, yield_obj_refs: bool = False
) -> Iterator[Any]:
    """Yield each ref's value, or the ref itself, once it is ready.

    `chunk_size` bounds how many values are fetched ahead of the caller. Any bound is met, since none are.
    """
    is_count(1)("chunk_size", chunk_size)
    ready = skate.as_completed(refs)
    return ready if yield_obj_refs else (skate.get(ref) for ref in ready)


def map_unordered(
    fn: RemoteFunction[..., Any],
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
) -> Iterator[Any]:
    """Run `fn.remote(item)` for each item, at most `backpressure_size` at a time, and yield as `as_completed` does."""
    if not hasattr(fn, "remote"):
        raise TypeError(f"map_unordered() takes a remote function, not {fn!r}. Wrap it in skate.remote().")
    is_count(1)("chunk_size", chunk_size)
    refs = (fn.remote(item) for item in items)
    if backpressure_size is None:
        return as_completed(refs, yield_obj_refs=yield_obj_refs)
    is_count(1)("backpressure_size", backpressure_size)
    ready = _through_window(refs, backpressure_size)
    return ready if yield_obj_refs else (skate.get(ref) for ref in ready)


def _through_window(refs: Iterator[skate.ObjectRef[Any]], size: int) -> Iterator[skate.ObjectRef[Any]]:
    running = list(itertools.islice(refs, size))
    while running:
        ready, running = skate.wait(running)
        yield from ready
        running += itertools.islice(refs, 1)
