"""Turns values into something that Ray carries cheaply, and back.

Skate pickles them itself, so that its serializers, its refs and its messages about what cannot be pickled are the
same on both engines. Ray sees the refs inside, to count them, and the large buffers, to map them.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import ray

from skate._definitions import Parameters
from skate._engine import Args, Engine, Kwargs
from skate._refs import ObjectRef
from skate._wire.calling import take_out_refs
from skate._wire.pickling import ATOMS, PROTOCOL, Pickled
from skate.exceptions import ObjectLostError
from skate.util.placement_group import PlacementGroup, PlacementGroupID

Ref = ObjectRef[Any]
"""Its `_state` is Ray's own ref, or Ray's handle to an actor."""

Packed = bytes | tuple[bytes, list[Any], list[Any]]
"""A pickle, with its buffers and the Ray refs and handles that it mentions if there are any."""


class Values:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._refs: WeakValueDictionary[bytes, Ref] = WeakValueDictionary()
        self._lock = threading.RLock()

    def track(self, native: Any) -> Ref:
        """Return the ref for one of Ray's that has just been made."""
        ref: Ref = ObjectRef(native.binary(), self._engine)
        ref._state = native
        self._refs[ref._id] = ref
        return ref

    def intern(self, native: Any) -> Ref:
        """Return the one ref that this process has for one of Ray's refs or handles."""
        is_actor = isinstance(native, ray.actor.ActorHandle)
        id = (native._actor_id if is_actor else native).binary()
        with self._lock:
            ref = self._refs.setdefault(id, ObjectRef(id, self._engine))
            # A handle that was found by name does not keep its actor alive. This one may.
            if ref._state is None or (is_actor and ref._state._ray_weak_ref):
                ref._state = native
        return ref

    def adopt(self, id: bytes) -> Ref:
        return self._refs.get(id) or self.intern(pickle.loads(id))

    def natives(self, refs: list[Ref]) -> list[Any]:
        engine = self._engine
        for ref in refs:
            if ref._engine is not engine:
                raise stale(ref)
        return [ref._state for ref in refs]

    def pack(self, value: object, what: str, name: str = "value") -> Packed:
        if type(value) in ATOMS:
            return pickle.dumps(value, PROTOCOL)
        return self._pack(value, what, lambda: {name: value})

    def pack_arguments(self, parameters: Parameters, args: Args, kwargs: Kwargs) -> list[Any]:
        """Return the arguments without the refs among them, followed by those refs, for Ray to wait for."""
        kinds = {*map(type, args), *map(type, kwargs.values())}
        call, inputs = take_out_refs(args, kwargs) if ObjectRef in kinds else ((args, kwargs, ()), [])
        kinds.discard(ObjectRef)
        packed: Packed
        if kinds <= ATOMS:
            packed = pickle.dumps(call, PROTOCOL)
        else:
            what = f"the arguments of {parameters.name}()"
            packed = self._pack(call, what, lambda: parameters.label(tuple(call[0]), call[1]))
        return [packed, *self.natives(inputs)] if inputs else [packed]

    def _pack(self, value: object, what: str, parts: Callable[[], dict[str, object]]) -> Packed:
        try:
            pickled = Pickled(value)
        except Exception as error:
            from skate._wire.culprits import unpicklable

            raise unpicklable(what, parts(), error) from None
        data = b"".join(pickled.chunks)
        if pickled.buffers or pickled.refs:
            return data, list(map(pickle.PickleBuffer, pickled.buffers)), self.natives(pickled.refs)
        return data

    def unpack(self, packed: Any) -> Any:
        if type(packed) is bytes:
            return pickle.loads(packed)
        if type(packed) is tuple:
            data, buffers, natives = packed
            _kept = list(map(self.intern, natives))  # where `adopt` will find them
            return pickle.loads(data, buffers=buffers)
        # Two values are Ray's own: that of a generator's `completed()`, and that of a placement group's `ready()`.
        return None if packed is None else PlacementGroup(PlacementGroupID(packed.id.binary()), packed.bundle_specs)


def stale(ref: Ref) -> ObjectLostError:
    return ObjectLostError(
        f"{ref} belongs to a cluster that this process has left. Refs do not outlive skate.shutdown(), "
        "and do not pass into a forked process."
    )
