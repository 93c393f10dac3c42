"""What a training function works on besides its config: its datasets, and the values that it captures.

Each is recorded as a digest that is the same each time the program runs. Code is left out, so that a bug can be fixed.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import inspect
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timezone
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

import skate
from skate.train._settings import tensor_bytes

_DATASET = "the dataset "
_MOST_FETCHED_BYTES = 64 * 2**20
_SIMPLE = frozenset({type(None), bool, int, float, str, bytes, list, tuple, dict})
_MOST_FIELDS = 32
_CLOCK_SLACK_S = 2.0
"""The system gives the time at which a process began only to about a second."""


def describe_inputs(
    function: Callable[..., Any], datasets: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, str | None]:
    """A fingerprint of each input, under the words by which a message names it."""
    values = {f"{_DATASET}{name!r}": dataset for name, dataset in datasets.items()} | dict(options)
    return {name: fingerprint(value) for name, value in (values | _captured(function)).items()}


def changed_inputs(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> list[str]:
    """A phrase for each input that differs. A variable that only one side has is a change of code, and passes."""
    changes = []
    for name in sorted({*old, *new}):
        before, now = old.get(name), new.get(name)
        if name.startswith(_DATASET) and (name in old) != (name in new):
            changes.append(f"{name} is {'new' if name in new else 'missing'}")
        elif before and now and before != now:
            is_digest = "#" in before + now
            changes.append(f"{name} has changed" if is_digest else f"{name} was {before} and is now {now}")
    return changes


def fingerprint(value: Any) -> str | None:
    """A number as it is, and anything else as a digest, since text may be a secret. None if it cannot be read.

    A clock reading is no input, so it is None too. As a field of a small record, such as a timer, it is left out.
    """
    if _is_clock_reading(value):
        return None
    if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() <= 64):
        return repr(value)
    digest = _Digest()
    try:
        _StablePickler(digest, {id(each) for each in _fields(value) if _is_clock_reading(each)}).dump(value)
    except Exception:  # a user's object may raise anything, and that must not keep a run from starting
        return None
    return f"#{digest.hashed.hexdigest()[:16]}"


def _fields(value: Any) -> Iterable[Any]:
    """Not those of anything large or deep: among many numbers, one would match a clock by chance."""
    fields = value if type(value) in (dict, list, tuple) else getattr(value, "__dict__", ())
    if len(fields) > _MOST_FIELDS:
        return ()
    return fields.values() if isinstance(fields, dict) else fields


def _is_clock_reading(value: Any) -> bool:
    """Whether one of the clocks has shown this since the process began."""
    if type(value) is datetime:
        # A naive one is local, or from `utcnow`.
        readings = [value] if value.tzinfo else [value, value.replace(tzinfo=timezone.utc)]
        ages_s = [(datetime.now(each.tzinfo) - each).total_seconds() for each in readings]
    elif type(value) is float:
        # Soon after booting, the monotonic clocks pass through numbers that a person might choose.
        clocks = [time.time] if value == round(value, 3) else [time.time, time.monotonic, time.perf_counter]
        ages_s = [clock() - value for clock in clocks]
    elif type(value) is int and 10**9 < value < 2**64:
        ages_s = [(clock() - value) / 1e9 for clock in (time.time_ns, time.monotonic_ns, time.perf_counter_ns)]
        ages_s = [*ages_s, time.time() - value] if value % 10**6 else []
    else:
        return False
    life_s = time.time() - psutil.Process().create_time() + _CLOCK_SLACK_S
    return any(0 <= age_s <= life_s for age_s in ages_s)


def _captured(loop: Callable[..., Any]) -> dict[str, Any]:
    """What the loop takes from around it, itself or through the functions and classes of its own module."""
    found: dict[str, Any] = {}
    while isinstance(loop, functools.partial):
        found["the loop's bound arguments"] = found.get("the loop's bound arguments"), loop.args, loop.keywords
        loop = loop.func
    if inspect.ismethod(loop):
        found["the loop's object"], loop = loop.__self__, loop.__func__
    elif not isinstance(loop, FunctionType):
        found["the loop's object"], loop = loop, type(loop).__call__
    module = getattr(loop, "__module__", None)
    waiting, seen = [loop], {id(loop)}
    for function in waiting:
        if not isinstance(function, FunctionType):
            continue
        owner = "" if function is loop else f" of {function.__name__}()"
        values = {f"the variable {name}{owner}": value for name, value in _enclosed(function).items()}
        if function.__globals__.get("__name__") == module:  # which a library's decorator does not share
            names = set(_global_names(function.__code__)) & set(function.__globals__)
            values |= {f"the global variable {name}": function.__globals__[name] for name in sorted(names)}
        found = values | found
        for value in values.values():
            is_own = isinstance(value, FunctionType | type) and value.__module__ == module
            if is_own and id(value) not in seen:
                seen.add(id(value))
                waiting += vars(value).values() if isinstance(value, type) else [value]
    # The variables of a function that was followed are compared one by one, so that a fix may add or remove some.
    return {name: value.__qualname__ if _is_named(value, seen) else value for name, value in found.items()}


def _is_named(value: Any, followed: set[int]) -> bool:
    return id(value) in followed and value.__name__ != "<lambda>"


def _enclosed(function: FunctionType) -> dict[str, Any]:
    """Its closure, and its parameters' defaults."""
    code = function.__code__
    values = dict(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    )
    values |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


class _Digest:
    """A file that keeps only the hash and the size of what is written to it."""

    def __init__(self) -> None:
        self.hashed, self.size_bytes = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hashed.update(view)
        self.size_bytes += view.nbytes


class _StablePickler(pickle.Pickler):
    """Writes a stand-in for whatever a pickle would show differently in each process."""

    def __init__(self, digest: _Digest, clock_readings: set[int]) -> None:
        super().__init__(digest, protocol=5)
        self.fast = True  # or equal values would differ by which of their parts are one object
        self._digest, self._clock_readings = digest, clock_readings
        self._seen: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if self._clock_readings and id(value) in self._clock_readings:
            return "a clock reading"
        if (kind := type(value)) in _SIMPLE:
            return None
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, type | ModuleType):
            return value.__name__
        if isinstance(value, skate.actor.ActorHandle) or hasattr(kind, "open_input_stream"):
            return kind.__name__  # a file system holds credentials, which expire
        if isinstance(value, skate.ObjectRef):
            return [self._fetch(value)]
        if hasattr(kind, "is_floating_point") and str(value.layout) == "torch.strided":
            return str(value.dtype), tuple(value.shape), tensor_bytes(value)
        if hasattr(value, "__dict__"):
            if id(value) in self._seen:  # objects may refer to each other in a circle
                return self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
        if isinstance(value, FunctionType):
            code = value.__code__
            body = [code.co_names, [each for each in code.co_consts if not isinstance(each, CodeType)], code.co_code]
            return value.__name__, body if value.__name__ == "<lambda>" else None, _enclosed(value)
        if kind.__module__.startswith("skate.data."):
            # A dataset is its plan, without its timings. A block is its rows, without the node that has them.
            return next(
                ([vars(value)[part]] for part in ("_plan", "ref") if part in getattr(value, "__dict__", ())), None
            )
        return None

    def _fetch(self, ref: skate.ObjectRef[Any]) -> Any:
        """Data that fills a cluster must not pass through the driver, so only its beginning is compared."""
        if self._digest.size_bytes > _MOST_FETCHED_BYTES:
            return None
        if not skate.wait([ref], timeout=0, fetch_local=False)[0]:
            raise LookupError("The value has not been computed yet.")
        return skate.get(ref)
