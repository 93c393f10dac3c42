"""Counters, gauges and histograms of your own, which the dashboard's /metrics shows."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from skate import _engine
from skate._wire.series import PROCESS_LABEL, Series

__all__ = ["Counter", "Gauge", "Histogram"]

_Self = TypeVar("_Self", bound="_Metric")
_RESERVED_TAGS = ("node", "le", PROCESS_LABEL)


class _Metric:
    """It may be made anywhere, and pickled. While Skate is not running, it records nothing."""

    _kind: ClassVar[Any]
    _boundaries: tuple[float, ...] = ()

    def __init__(self, name: str, description: str = "", tag_keys: Sequence[str] | None = None) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"(?!skate_)[a-zA-Z_:][\w:]*", name, re.ASCII)):
            raise ValueError(
                f"A metric's name has letters, digits and _, and does not begin with skate_, unlike {name!r}."
            )
        if isinstance(tag_keys, str) or not all(isinstance(key, str) for key in tag_keys or ()):
            raise TypeError(f'tag_keys must be a tuple of strings, such as ("model",), not {tag_keys!r}.')
        for key in tag_keys or ():
            if key in _RESERVED_TAGS or not re.fullmatch(r"(?!__)[a-zA-Z_]\w*", key, re.ASCII):
                raise ValueError(
                    f"A tag's key has letters, digits and _, and is not node, le or {PROCESS_LABEL}, unlike {key!r}."
                )
        self._name, self._description, self._tag_keys = name, str(description), tuple(tag_keys or ())
        self._default_tags: dict[str, str] = {}

    def set_default_tags(self: _Self, default_tags: Mapping[str, str]) -> _Self:
        self._check(default_tags)
        self._default_tags = dict(default_tags)
        return self

    @property
    def info(self) -> dict[str, Any]:
        facts = {"name": self._name, "description": self._description, "tag_keys": self._tag_keys}
        return {
            **facts,
            "default_tags": self._default_tags,
            **({"boundaries": list(self._boundaries)} if self._boundaries else {}),
        }

    def _check(self, tags: Mapping[str, str]) -> None:
        for key, text in tags.items():
            if key not in self._tag_keys:
                raise ValueError(f"{self._name} has no tag {key!r}. Its tag_keys are {self._tag_keys}.")
            if not isinstance(text, str):
                raise TypeError(f"The tag {key!r} must be a string, not {text!r}.")

    def _record(self, value: float, tags: Mapping[str, str] | None) -> None:
        if not isinstance(value, int | float | numbers.Real):
            raise TypeError(f"{self._name} takes a number, not {value!r}.")
        self._check(tags or {})
        given = {**self._default_tags, **(tags or {})}
        if missing := [key for key in self._tag_keys if key not in given]:
            raise ValueError(f"{self._name} needs a value for the tag {missing[0]!r}, here or from set_default_tags().")
        if (engine := _engine.current) is not None:
            pairs = tuple((key, _sendable(given[key])) for key in sorted(given))
            engine.measure(
                Series(self._name, self._kind, _sendable(self._description), self._boundaries, pairs), float(value)
            )


@functools.lru_cache(1024)
def _sendable(text: str) -> str:
    """A file's name may hold a lone surrogate."""
    return text.encode(errors="replace").decode()


class Counter(_Metric):
    """A total that only grows."""

    _kind = "counter"

    def inc(self, value: float = 1.0, tags: Mapping[str, str] | None = None) -> None:
        if isinstance(value, numbers.Real) and not float(value) > 0:
            raise ValueError(f"A counter grows by more than 0, not by {value!r}.")
        self._record(value, tags)


class Gauge(_Metric):
    """A value that goes up and down. Each process has its own, under the label `WorkerId`."""

    _kind = "gauge"

    def set(self, value: float | None, tags: Mapping[str, str] | None = None) -> None:
        if value is not None:
            self._record(value, tags)


class Histogram(_Metric):
    """Counts values by the least of `boundaries` that they do not pass."""

    _kind = "histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        self._boundaries = bounds = () if boundaries is None else tuple(map(float, boundaries))
        if not bounds or not all(low < high for low, high in itertools.pairwise((-math.inf, *bounds, math.inf))):
            raise ValueError(f"boundaries must be rising numbers, such as [0.1, 1, 10], not {boundaries!r}.")

    def observe(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        self._record(value, tags)
