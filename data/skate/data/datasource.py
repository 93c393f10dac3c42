"""How the names of folders become columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skate._common.checks import check_choice

__all__ = ["Partitioning"]


@dataclass
class Partitioning:
    """With the style "hive", each folder `name=value` gives a column. With "dir", the folders below `base_dir` give
    those in `field_names`. The values have the types that Skate wrote them with, and are otherwise text.
    `field_types` gives others: `int`, `float`, `bool` or `str`.
    """

    style: str
    base_dir: Any = None
    field_names: Sequence[str] | None = None
    field_types: Mapping[str, type] | None = None

    def __post_init__(self) -> None:
        check_choice("style", self.style, ("hive", "dir"))
        for kind in (self.field_types or {}).values():
            check_choice("A field's type", kind, (str, int, float, bool))
        if self.style == "dir" and not self.field_names:
            raise ValueError('The style "dir" needs field_names, with a name for each level of folders.')
