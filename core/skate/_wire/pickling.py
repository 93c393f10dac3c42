"""Turns users' values into pickles, keeping large buffers apart so that they are copied once."""

from __future__ import annotations

import marshal
import pickle
import random
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from skate._refs import ObjectRef, adopt
from skate._wire import arrays
from skate._wire.limits import INLINE_BYTES

PROTOCOL = 5

ATOMS = frozenset({int, float, bool, type(None), str, bytes})
"""Types that plain pickle handles alone, several times faster than a `Pickler` can be made."""

Reducer = Callable[[Any], Any]
custom_reducers: dict[type, Reducer] = {}


class _Chunks(list[Any]):
    """A file that keeps what is written. Pickle hands large `bytes` over as they are, which saves a copy."""

    write = list.append


class Pickled:
    """A pickle in pieces, the buffers left out of it, and the refs inside it."""

    __slots__ = ("buffers", "chunks", "refs")

    def __init__(self, value: object) -> None:
        self.chunks = _Chunks()
        self.buffers: list[memoryview] = []
        self.refs: list[ObjectRef[Any]] = []
        pickler = _Pickler(self.chunks, PROTOCOL, self._is_in_band)
        pickler.refs = self.refs
        pickler.dump(value)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < INLINE_BYTES:
            return True
        self.buffers.append(raw)
        return False

    def load(self) -> Any:
        """Return a copy of the value that shares no memory with it."""
        return pickle.loads(b"".join(self.chunks), buffers=map(bytearray, self.buffers))


def picklable(value: object) -> bool:
    try:
        Pickled(value)
    except Exception:
        return False
    return True


def survives(value: object) -> bool:
    """Whether `value` can be both pickled and unpickled."""
    try:
        Pickled(value).load()
    except Exception:
        return False
    return True


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    refs: list[ObjectRef[Any]]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is ObjectRef:
            self.refs.append(value)
            return adopt, (value._id,)
        if reducer := custom_reducers.get(kind) or _REDUCERS.get((kind.__module__, kind.__name__)):
            return reducer(value)
        reduced = super().reducer_override(value)
        if issubclass(kind, type) and reduced is not NotImplemented and len(reduced) == 6:
            return _guard_class(value, *reduced)
        return reduced


# Cloudpickle sets a class's attributes again each time that it loads the class. The process that defined the class
# must be spared: a returned instance would otherwise overwrite its class attributes with a worker's stale copies.
_defined_here: weakref.WeakSet[type] = weakref.WeakSet()
_received: weakref.WeakSet[type] = weakref.WeakSet()


def _guard_class(cls: type, make: Any, args: Any, state: Any, items: Any, pairs: Any, set_state: Any) -> Any:
    if cls not in _received:
        _defined_here.add(cls)
    return make, args, (set_state, state), items, pairs, _set_class_state


def _set_class_state(cls: type, guarded: tuple[Callable[[type, Any], None], Any]) -> None:
    if cls not in _defined_here:
        _received.add(cls)
        set_state, state = guarded
        set_state(cls, state)


# `from random import random` binds the module's hidden generator. Copying that would give every task the same numbers.
def _python_generator() -> object:
    return random.random.__self__  # type: ignore[attr-defined]


def _numpy_generator() -> object:
    import numpy.random

    return numpy.random.random.__self__


def _by_name(generator: Callable[[], object]) -> Reducer:
    return lambda value: (generator, ()) if value is generator() else NotImplemented


# Keyed by name, so that a library is never imported just to find out that a value is not one of its own.
_REDUCERS: dict[tuple[str, str], Reducer] = {
    # Some releases of cloudpickle drop a function's file name, and with it the source lines of its tracebacks.
    ("builtins", "code"): lambda code: (marshal.loads, (marshal.dumps(code),)),
    ("random", "Random"): _by_name(_python_generator),
    ("numpy.random.mtrand", "RandomState"): _by_name(_numpy_generator),
    ("numpy", "ndarray"): arrays.reduce_ndarray,
    ("torch", "Tensor"): arrays.reduce_tensor,
    ("torch.storage", "TypedStorage"): arrays.reduce_storage,
    ("torch.storage", "UntypedStorage"): arrays.reduce_storage,
    ("pyarrow.lib", "Table"): arrays.reduce_table,
    ("pyarrow.lib", "RecordBatch"): arrays.reduce_table,
}
