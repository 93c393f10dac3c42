"""The caller's end of a generator task."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from skate._ray.values import Ref
from skate._refs import _completer

if TYPE_CHECKING:
    from skate._ray.engine import RayEngine


class RayStream:
    def __init__(self, engine: RayEngine, generator: Any, has_backpressure: bool) -> None:
        self._engine, self._generator = engine, generator
        self.completed = engine.values.intern(generator.completed())
        if has_backpressure:  # with nobody to read it, it would wait or run for ever
            cancel = functools.partial(engine.cancel, self.completed, False, True)
            weakref.finalize(self, _completer(), cancel).atexit = False

    def peek(self) -> Ref:
        self._engine.check_open(self.completed)
        generator = self._generator
        upcoming, _ = generator.worker.core_worker.peek_object_ref_stream(generator.completed())
        return self._engine.values.intern(upcoming)

    def take(self) -> Ref | None:
        self._engine.check_open(self.completed)
        native = next(self._generator, None)
        return None if native is None else self._engine.values.intern(native)

    def is_finished(self) -> bool:
        self._engine.check_open(self.completed)
        return bool(self._generator.is_finished())
