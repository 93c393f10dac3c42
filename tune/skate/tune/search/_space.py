"""Walks search spaces: dicts, lists and tuples with domains and grids anywhere inside."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from skate.tune.search.sample import Categorical, ConfigView, Domain, Function, Number, _options

Path = tuple[Any, ...]

Draw = Callable[[str, Number | Categorical], Any]
"""Given a label that is unique in the space, answers with a number, or with the index of a category."""


def is_grid(value: object) -> bool:
    return type(value) is dict and len(value) == 1 and "grid_search" in value


def children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def variables(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The outermost domains and grids."""
    if isinstance(space, Domain) or is_grid(space):
        yield path, space
    else:
        for key, child in children(space):
            yield from variables(child, (*path, key))


def has_variables(space: Any) -> bool:
    return any(variables(space))


def label(path: Path) -> str:
    return "/".join(map(str, path))


def branch_label(name: str, index: int) -> str:
    return f"{name}[{index}]"


def value_at(config: Any, path: Path) -> Any:
    for key in path:
        config = config[key]
    return config


def with_value(space: Any, path: Path, value: Any) -> Any:
    """A copy of the containers along `path`, with `value` at its end."""
    if not path:
        return value
    copy = space.copy() if isinstance(space, dict) else list(space)
    copy[path[0]] = with_value(space[path[0]], path[1:], value)
    return tuple(copy) if isinstance(space, tuple) else copy


def copied(config: Any) -> Any:
    """New dicts and lists around the same leaves."""
    if type(config) is dict:
        return {key: copied(value) for key, value in config.items()}
    return list(map(copied, config)) if type(config) is list else config


def merged(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict) and not is_grid(base):
        return {**base, **{key: merged(base.get(key), value) for key, value in changes.items()}}
    return changes


def unflattened(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.split("/")
        holder = nested
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    return nested


class Grid:
    """The combinations of a space's grids, by number. None is built until it is asked for."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._axes = [(path, _Axis(each["grid_search"])) for path, each in variables(space) if is_grid(each)]
        self.size = 1
        for _, axis in self._axes:
            self.size *= axis.size

    def __getitem__(self, number: int) -> Any:
        space = self._space
        for path, axis in self._axes:
            number, position = divmod(number, axis.size)
            space = with_value(space, path, axis[position])
        return space


class _Axis:
    """A value that has grids of its own stands for all of their combinations."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = _options("grid_search", values)
        is_nested = not isinstance(values, range) and any(map(has_variables, self._values))
        self._grids = list(map(Grid, self._values)) if is_nested else []
        self.size = sum(grid.size for grid in self._grids) or len(self._values)

    def __getitem__(self, position: int) -> Any:
        for grid in self._grids:
            if position < grid.size:
                return grid[position]
            position -= grid.size
        return self._values[position]


def at_random(rng: random.Random) -> Draw:
    def draw(name: str, domain: Number | Categorical) -> Any:
        return rng.randrange(len(domain)) if isinstance(domain, Categorical) else domain._draw(rng, {})

    return draw


def resolve(space: Mapping[str, Any], rng: random.Random, draw: Draw | None = None) -> dict[str, Any]:
    """A config with a value in place of each domain. The space's own grids must have been chosen already."""
    resolver = _Resolver(rng, draw or at_random(rng))
    resolver.root = resolver.drawn(copied(dict(space)), "")
    config: dict[str, Any] = resolver.computed(resolver.root)
    return config


class _Resolver:
    """Draws first. Then it calls each `sample_from`, sooner if another one reads its value."""

    def __init__(self, rng: random.Random, draw: Draw) -> None:
        self.root: Any = None
        self._rng, self._draw = rng, draw

    def drawn(self, space: Any, prefix: str) -> Any:
        for path, variable in list(variables(space)):
            name = "/".join(filter(None, [prefix, label(path)]))
            space = with_value(space, path, self._value(name, variable))
        return space

    def _value(self, name: str, variable: Any) -> Any:
        if is_grid(variable):
            raise ValueError(
                f"The grid_search at {name!r} cannot be expanded, because it is inside a random choice or was given "
                "to a searcher that has no grids. Use choice() there."
            )
        if isinstance(variable, Categorical):
            index = self._draw(name, variable)
            return self.drawn(copied(variable[index]), branch_label(name, index))
        if isinstance(variable, Number):
            return self._draw(name, variable)
        return _Deferred(self, name, variable)

    def call(self, name: str, domain: Function) -> Any:
        value = domain._draw(self._rng, _LazyView(self.root))
        return self.computed(self.drawn(_unwrapped(value), name))

    def computed(self, value: Any) -> Any:
        if isinstance(value, _Deferred):
            return value.get()
        for key, child in children(value):
            if (new := self.computed(child)) is not child:
                value = with_value(value, (key,), new)
        return value


class _Deferred:
    def __init__(self, resolver: _Resolver, name: str, domain: Function) -> None:
        self.resolver, self._name, self._domain = resolver, name, domain
        self._values: list[Any] = []
        self._has_begun = False

    def get(self) -> Any:
        if not self._values:
            if self._has_begun:
                raise ValueError(f"The sample_from at {self._name!r} depends on its own value. Break the cycle.")
            self._has_begun = True
            self._values.append(self.resolver.call(self._name, self._domain))
        return self._values[0]


class _LazyView(ConfigView):
    def __getitem__(self, key: Any) -> Any:
        if key not in self._values:
            return super().__getitem__(key)
        return _lazily(self._values[key])


def _lazily(value: Any) -> Any:
    if isinstance(value, _Deferred):
        value = value.get()
    if type(value) is dict:
        return _LazyView(value)
    return _LazyList(value) if type(value) in (list, tuple) and _has_deferred(value) else value


class _LazyList(Sequence[Any]):
    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __getitem__(self, index: Any) -> Any:
        return _lazily(self.items[index])

    def __len__(self) -> int:
        return len(self.items)


def _has_deferred(value: Any) -> bool:
    return isinstance(value, _Deferred) or any(_has_deferred(child) for _, child in children(value))


def _unwrapped(value: Any) -> Any:
    if isinstance(value, ConfigView | _LazyList):
        return copied(value.items if isinstance(value, _LazyList) else value._values)
    for key, child in children(value):
        if (new := _unwrapped(child)) is not child:
            value = with_value(value, (key,), new)
    return value


def fixed_by(space: Any, point: Mapping[str, Any]) -> Any:
    """The space with the values of `point`, which may be nested or have keys such as `a/b`."""
    for key, value in point.items():
        path: Path = (key,) if key in space else tuple(str(key).split("/"))
        try:
            current = value_at(space, path)
        except (KeyError, TypeError):
            raise ValueError(f"points_to_evaluate has {key!r}, but param_space has only {list(space)}.") from None
        is_nested = isinstance(value, Mapping) and isinstance(current, dict) and not is_grid(current)
        space = with_value(space, path, fixed_by(current, value) if is_nested else value)
    return space


def draws_of(space: Any, point: Mapping[str, Any]) -> dict[str, Any]:
    """What a `Draw` must answer to give the values in `point`."""
    fixed = fixed_by(space, point)
    draws = {}
    for path, domain in variables(space):
        if (value := value_at(fixed, path)) is domain:
            continue
        if isinstance(domain, Categorical):
            if value not in domain.categories:
                raise ValueError(f"points_to_evaluate has {value!r} for {label(path)!r}, which is not in {domain}.")
            value = domain.categories.index(value)
        draws[label(path)] = value
    return draws


def refuse_grids(space: Any, searcher: str) -> None:
    for path, variable in variables(space):
        if is_grid(variable):
            raise ValueError(f"{searcher} cannot search the grid at {label(path)!r}. Use choice() for it.")
