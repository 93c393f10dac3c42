"""What is stored for one series: its model as a pickle, and beside it all that can be answered without unpickling."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import io
import json
import pickle
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from skate import cloudpickle

_DISTRIBUTIONS = {"sklearn": "scikit-learn"}


class Limits(msgspec.Struct, frozen=True):
    """What a series' past says about any forecast of it."""

    peak: float
    """The greatest size of a value."""
    length: int
    is_never_negative: bool


class Record(msgspec.Struct, frozen=True):
    """Arrays are doubles."""

    end: int
    """The tick of the last step before the forecast."""
    recent: bytes
    """The last steps, as in `Series.content`."""
    tested: bytes
    """What the latest backtest forecast for the very last of those."""
    spread: float
    """The deviation of the error one step ahead, for a model that has no interval of its own."""
    forecast: bytes
    """Forecasts, lower bounds and upper bounds at the fleet's horizon and level. Empty where regressors are needed."""
    model: bytes
    lag: int = 0
    """The last steps that have no value, which the model has not seen and has to forecast too."""
    limits: Limits | None = None
    """Format 1 has none."""
    trial: bytes = b""
    """Where regressors are needed, what `forecast` would be with stand-ins for them."""
    promotions: tuple[int, ...] = ()
    """The places of the regressors that are 0 where they are unknown."""


class Outcome(NamedTuple):
    """A row of the index, and its record."""

    key: str
    state: str
    """One of "fitted", "short", "inactive", "exploded" and "failed"."""
    model: str
    error: str | None
    mae: float | None
    baseline_mae: float | None
    rmsse: float | None
    baseline_rmsse: float | None
    libraries: str
    record: bytes


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Record).decode


class _NotingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    packages: set[str]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            self.packages.add(str(module).partition(".")[0])
        return super().reducer_override(value)


def pickled(model: object) -> tuple[bytes, str]:
    """The pickle, and as JSON the versions of the libraries that it refers to."""
    pickler = _NotingPickler(file := io.BytesIO())
    pickler.packages = {"python"}
    pickler.dump(model)
    return file.getvalue(), _versions(frozenset(pickler.packages - {"skate", "cloudpickle"}))


class _SeparatingUnpickler(pickle.Unpickler):
    """cloudpickle loads a script's class into the live one that it came from, so versions would share their code."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_make_skeleton_class":
            return lambda kind, title, bases, options, _, *rest: found(kind, title, bases, options, None, *rest)
        return found


def unpickled(content: bytes) -> Any:
    return _SeparatingUnpickler(io.BytesIO(content)).load()


@functools.cache
def _versions(packages: frozenset[str]) -> str:
    return json.dumps({name: version for name in sorted(packages) if (version := _installed(name))})


def _installed(package: str) -> str | None:
    if package == "python":
        return "{}.{}".format(*sys.version_info)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(_DISTRIBUTIONS.get(package, package))
    return None


def mismatches(recorded: Iterable[Mapping[str, str]]) -> str:
    """A sentence about the libraries that have changed since, or nothing."""
    changed = sorted({pair for versions in recorded for pair in versions.items() if pair[1] != _installed(pair[0])})
    told = [f"{name} {then} (here: {_installed(name) or 'not installed'})" for name, then in changed]
    return f'Models were fitted with {", ".join(told)}. Install those, or fit with refit="all".' if told else ""
