"""What a pool's calls return at once. The pool's threads fill them in, one numbered chunk at a time."""

from __future__ import annotations

import logging
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("skate")

Outcome = list[Any] | BaseException
Callback = Callable[[Any], object] | None


class AsyncResult:
    """The result of `apply_async`, `map_async` or `starmap_async`. The first error ends it."""

    def __init__(self, callback: Callback, error_callback: Callback, is_single: bool = False) -> None:
        self._callback, self._error_callback, self._is_single = callback, error_callback, is_single
        self._lock = threading.Lock()
        self._chunks: dict[int, list[Any]] = {}
        self._count: int | None = None
        self._is_decided = False
        self._error: BaseException | None = None
        self._value: Any = None
        self._ready = threading.Event()

    def ready(self) -> bool:
        return self._ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("The result is not ready yet. Call wait() first.")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._ready.wait(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not self._ready.wait(timeout):
            raise multiprocessing.TimeoutError(f"The result was not ready within {timeout} s.")
        if self._error is not None:
            raise self._error
        return self._value

    def _deliver(self, index: int, outcome: Outcome) -> None:
        if isinstance(outcome, BaseException):
            self._settle(outcome)
        else:
            self._chunks[index] = outcome
            self._settle(None)

    def _expect(self, count: int) -> None:
        self._count = count
        self._settle(None)

    def _settle(self, error: BaseException | None) -> None:
        with self._lock:
            if self._is_decided or (error is None and len(self._chunks) != self._count):
                return
            self._is_decided, self._error = True, error
        if error is None:
            values = [value for index in range(len(self._chunks)) for value in self._chunks.pop(index)]
            self._value = values[0] if self._is_single else values
        callback, argument = (self._callback, self._value) if error is None else (self._error_callback, error)
        try:
            if callback is not None:
                callback(argument)
        except Exception:
            logger.exception("A callback of a Pool failed.")
        finally:
            self._ready.set()


class IMapIterator:
    """The results of `imap` or `imap_unordered`. It raises a chunk's error in its place, and can then go on."""

    def __init__(self, ordered: bool) -> None:
        self._ordered = ordered
        self._changed = threading.Condition()
        self._chunks: dict[int, Outcome] = {}
        self._values: deque[Any] = deque()
        self._delivered = self._taken = 0
        self._count: int | None = None

    def __iter__(self) -> IMapIterator:
        return self

    def __next__(self) -> Any:
        return self.next()

    def next(self, timeout: float | None = None) -> Any:
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._values or self._taken in self._chunks or self._taken == self._count, timeout
            ):
                raise multiprocessing.TimeoutError(f"The next result was not ready within {timeout} s.")
            if not self._values:
                if self._taken == self._count:
                    raise StopIteration
                outcome = self._chunks.pop(self._taken)
                self._taken += 1
                if isinstance(outcome, BaseException):
                    raise outcome
                self._values.extend(outcome)
            return self._values.popleft()

    def _deliver(self, index: int, outcome: Outcome) -> None:
        with self._changed:
            self._chunks[index if self._ordered else self._delivered] = outcome
            self._delivered += 1
            self._changed.notify_all()

    def _expect(self, count: int) -> None:
        with self._changed:
            self._count = count
            self._changed.notify_all()
