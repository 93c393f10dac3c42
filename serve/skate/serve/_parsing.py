"""Turns what users pass as options into checked structs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from skate._common.text import suggest

S = TypeVar("S", bound=msgspec.Struct)

Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
PositiveCount = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Amount = Annotated[float, msgspec.Meta(ge=0)]
PositiveAmount = Annotated[float, msgspec.Meta(gt=0)]


def parse(cls: type[S], given: object, what: str, unsupported: Collection[str] = ()) -> S:
    """Make a `cls` of a mapping, or check one that was constructed. None always means the default."""
    if isinstance(given, cls):
        given = msgspec.structs.asdict(given)
    if not isinstance(given, Mapping):
        raise TypeError(f"The {what} must be a dict, not {given!r}.")
    fields = {name: value for name, value in given.items() if value is not None and (name not in unsupported or value)}
    for name in fields:
        if name in unsupported:
            raise ValueError(f"Skate does not support {name!r} in the {what}. See docs/serve.md.")
        if name not in cls.__struct_fields__:
            raise ValueError(f"Unknown name {name!r} in the {what}. {suggest(str(name), cls.__struct_fields__)}")
    try:
        return msgspec.convert(fields, cls)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        if (name := place.rstrip("`")) in fields:
            raise ValueError(f"{name} cannot be {fields[name]!r} in the {what}. {problem}.") from None
        raise ValueError(f"Bad {what}: {error}") from None


def renamed(given: Any, old_names: Mapping[str, str]) -> Any:
    """Translate retired spellings. Where both are given, the current one counts."""
    if not isinstance(given, Mapping):
        return given
    fields = {name: value for name, value in given.items() if name not in old_names}
    for old, new in old_names.items():
        if fields.get(new) is None and given.get(old) is not None:
            fields[new] = given[old]
    return fields


def check_route_prefix(prefix: object) -> None:
    if prefix is None or prefix == "/":
        return
    if not isinstance(prefix, str) or not prefix.startswith("/") or prefix.endswith("/") or set(prefix) & set("{}?#"):
        raise ValueError(f'route_prefix must be None, "/" or a plain path such as "/models/iris", not {prefix!r}.')
    if f"{prefix}/".startswith("/-/"):
        raise ValueError(f"route_prefix cannot be {prefix!r}: the paths below /-/ are Serve's own.")


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
        raise ValueError(f"The name of {what} must be 1 to 200 printable characters, not {name!r}.")
