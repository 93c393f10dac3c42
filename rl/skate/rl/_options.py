"""How a config declares its options and checks their values."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from skate.tune.search.sample import Domain

Schedule = float | list[tuple[int, float]]
"""A number, or (sampled steps, value) points that straight lines join."""


@dataclass(frozen=True)
class Rule:
    wanted: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: Rule) -> Rule:
        return Rule(f"{self.wanted} or {other.wanted}", lambda value: self.accepts(value) or other.accepts(value))

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.wanted}, not {value!r}.")


@dataclass(frozen=True)
class _Only(Rule):
    remedy: str

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(f"Skate does not support {name}={value!r}. {self.remedy}")


class Option:
    """A config's attribute, which is checked as it is set. A search space passes until Tune has drawn from it."""

    def __init__(self, default: Any, rule: Rule) -> None:
        self.default, self.rule = default, rule

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, config: object, value: Any) -> None:
        if not has_search_space(value):
            self.rule.check(self.name, value)
        vars(config)[self.name] = copied(value)


def option(default: Any, rule: Rule) -> Any:
    return Option(default, rule)


def only(value: Any, remedy: str, *synonyms: Any) -> Any:
    """One of RLlib's options, of which Skate supports a single value."""
    return Option(value, _Only(repr(value), one_of(value, *synonyms).accepts, remedy))


def one_of(*choices: Any) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: any(value == choice for choice in choices))


def number(wanted: str, accepts: Callable[[Any], bool]) -> Rule:
    return Rule(
        wanted, lambda value: isinstance(value, numbers.Real) and not isinstance(value, bool) and accepts(value)
    )


def whole(least: int) -> Rule:
    integral = number("", lambda value: isinstance(value, numbers.Integral) and int(value) >= least)
    return Rule(f"a whole number from {least}", integral.accepts)


def list_of(wanted: str, each: Rule, length: int | None = None) -> Rule:
    return Rule(
        wanted,
        lambda value: (
            isinstance(value, list | tuple) and length in (None, len(value)) and all(map(each.accepts, value))
        ),
    )


def schedule(each: Rule) -> Rule:
    def accepts(points: Any) -> bool:
        return (
            list_of("", list_of("", AMOUNT, 2)).accepts(points)
            and len(points) > 0
            and all(each.accepts(value) for _, value in points)
            and all(earlier[0] < later[0] for earlier, later in itertools.pairwise(points))
        )

    return each | Rule("a list of (step, value) pairs with rising steps", accepts)


ANYTHING = Rule("anything", lambda value: True)
NONE = one_of(None)
FLAG = one_of(True, False)
AMOUNT = number("a finite number from 0", lambda value: 0 <= value < math.inf)
POSITIVE = number("a number above 0", lambda value: value > 0)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
GPUS = number("a whole number or a fraction of 1", lambda value: 0 <= value <= 1 or (value > 1 and value % 1 == 0))
DICT = Rule("a dict", lambda value: isinstance(value, Mapping))
CALLABLE = Rule("a class or a function", callable)


def value_at(points: Schedule, step: int) -> float:
    if not isinstance(points, list | tuple):
        return points
    for (start, first), (end, last) in itertools.pairwise(points):
        if step < end:
            return first + (last - first) * max(step - start, 0) / (end - start)
    return points[-1][1]


def settings(name: str, given: Mapping[str, Any], known: Mapping[str, Option]) -> dict[str, Any]:
    """Check a dict of options within an option, and fill in their defaults."""
    for key, value in given.items():
        if key not in known:
            raise ValueError(f"Skate does not support {key!r} in {name}. The keys are {', '.join(known)}.")
        if not has_search_space(value):
            known[key].rule.check(f"{name}[{key!r}]", value)
    return {key: given.get(key, each.default) for key, each in known.items()}


def has_search_space(value: Any) -> bool:
    if isinstance(value, dict):
        return "grid_search" in value or any(map(has_search_space, value.values()))
    return isinstance(value, Domain) or (isinstance(value, list | tuple) and any(map(has_search_space, value)))


def copied(value: Any) -> Any:
    """Copy dicts and lists, and share what they hold, which may be large."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return list(map(copied, value)) if type(value) is list else value
