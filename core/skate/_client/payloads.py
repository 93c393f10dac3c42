"""Turns values, arguments and errors into payloads, and back."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from skate._client.ledger import Ledger
from skate._client.store import Store
from skate._definitions import Parameters
from skate._engine import Args, Kwargs
from skate._refs import ObjectRef
from skate._wire import limits
from skate._wire.calling import Slots, fill_in, take_out_refs
from skate._wire.limits import INLINE_BYTES
from skate._wire.messages import Blob, Failure, Parcel, Payload, Value
from skate._wire.pickling import ATOMS, PROTOCOL, Pickled
from skate.exceptions import RayActorError, RayError, RayTaskError

Kept = list[ObjectRef[Any]]
"""Refs that a payload mentions. The caller keeps them until it has sent the payload."""


class Payloads:
    def __init__(self, store: Store, ledger: Ledger, mint: Callable[[], bytes]) -> None:
        self._store, self._ledger, self._mint = store, ledger, mint

    def pack(self, value: object, kept: Kept, what: str, name: str = "value") -> Value:
        if type(value) in ATOMS:
            data = pickle.dumps(value, PROTOCOL)
            return data if len(data) <= INLINE_BYTES else self._parcel([data], (), [], kept)
        return self._pack(value, kept, what, lambda: {name: value})

    def pack_arguments(
        self, parameters: Parameters, args: Args, kwargs: Kwargs, kept: Kept
    ) -> tuple[Value, list[bytes]]:
        """Return the arguments without the refs among them, and the ids of those refs."""
        kinds = {*map(type, args), *map(type, kwargs.values())} if kwargs else set(map(type, args))
        inputs: list[bytes] = []
        call: tuple[Sequence[Any], Kwargs, Slots] = args, kwargs, ()
        if len(args) + len(kwargs) > limits.ARGUMENTS:
            raise ValueError(
                f"{parameters.name}() was given {len(args) + len(kwargs):,} arguments, "
                f"over the limit of {limits.ARGUMENTS:,}. Pass them as one list."
            )
        if ObjectRef in kinds:
            kinds.remove(ObjectRef)
            call, refs = take_out_refs(args, kwargs)
            inputs = [ref._id for ref in refs]
        if kinds <= ATOMS:
            data = pickle.dumps(call, PROTOCOL)
            return data if len(data) <= INLINE_BYTES else self._parcel([data], (), [], kept), inputs
        what = f"the arguments of {parameters.name}()"
        return self._pack(call, kept, what, lambda: parameters.label(tuple(call[0]), call[1])), inputs

    def _pack(self, value: object, kept: Kept, what: str, parts: Callable[[], dict[str, object]]) -> Value:
        try:
            pickled = Pickled(value)
        except Exception as error:
            from skate._wire.culprits import unpicklable

            raise unpicklable(what, parts(), error) from None
        chunks = pickled.chunks
        if pickled.buffers or len(chunks) > 1 or len(chunks[0]) > INLINE_BYTES:
            return self._parcel(chunks, pickled.buffers, pickled.refs, kept)
        kept += pickled.refs
        data: bytes = chunks[0]
        return Parcel(data, [ref._id for ref in pickled.refs]) if pickled.refs else data

    def _parcel(self, chunks: Sequence[Any], buffers: Sequence[memoryview], refs: Kept, kept: Kept) -> Parcel:
        refs.append(self._ledger.track(self._mint()))
        kept += refs
        return Parcel(self._store.write(refs[-1], chunks, buffers), [ref._id for ref in refs])

    def unpack(self, payload: Payload) -> Any:
        if type(payload) is bytes:
            return pickle.loads(payload)
        if isinstance(payload, Failure):
            raise self.error(payload)
        assert isinstance(payload, Parcel)
        if isinstance(payload.data, Blob):
            data, *buffers = self._store.read(payload.data)
            return pickle.loads(data, buffers=buffers)
        return pickle.loads(payload.data)

    def unpack_arguments(self, payload: Value, inputs: Sequence[Any]) -> tuple[Sequence[Any], Kwargs]:
        return fill_in(self.unpack(payload), inputs)

    def error(self, failure: Failure) -> Exception:
        if failure.kind == "RayTaskError":
            return self._task_error(failure)
        error = failure.as_error()
        if isinstance(error, RayActorError):
            error.may_have_started = failure.started
            if failure.cause is not None:
                error.cause = self._task_error(failure)
        return error

    def _task_error(self, failure: Failure) -> RayTaskError:
        cause: BaseException = RayError(failure.text)
        if failure.cause is not None:
            try:
                cause = self.unpack(failure.cause)
            except Exception as error:
                cause = RayError(f"{failure.text}\nThe exception could not be unpickled here: {error!r}")
        return RayTaskError(failure.function, failure.text, cause).as_instanceof_cause()
