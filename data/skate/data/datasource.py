"""How the names of folders become columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from skate._common.checks import check_choice

__all__ = ["Partitioning"]

_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


@dataclass
class Partitioning:
    """With the style "hive", each folder `name=value` gives a column. With "dir", the folders below `base_dir` give
    those in `field_names`. The values are text, unless `field_types` has `int`, `float` or `bool` for them.
    """

    style: str
    base_dir: Any = None
    field_names: Sequence[str] | None = None
    field_types: Mapping[str, type] | None = None

    def __post_init__(self) -> None:
        check_choice("style", self.style, ("hive", "dir"))
        for kind in (self.field_types or {}).values():
            check_choice("A field's type", kind, _TYPES)
        if self.style == "dir" and not self.field_names:
            raise ValueError('The style "dir" needs field_names, with a name for each level of folders.')

    def _values(self, path: str, base: str) -> dict[str, pa.Scalar]:
        folders = path.removeprefix(f"{base}/").split("/")[:-1]
        if self.style == "hive":
            pairs = (folder.split("=") for folder in folders if folder.count("=") == 1 and folder[0] != "=")
            texts = {unquote(name): None if text == _NULL_FOLDER else unquote(text) for name, text in pairs}
        elif len(names := self.field_names or ()) == len(folders) or (not base and len(names) < len(folders)):
            texts = dict(zip(names, folders[-len(names) :], strict=True))
        else:
            raise ValueError(f"{path} is {len(folders)} folders below base_dir, but field_names is {list(names)}.")
        kinds = {name: _TYPES[(self.field_types or {}).get(name, str)] for name in texts}
        try:
            return {name: pa.scalar(text, pa.string()).cast(kinds[name]) for name, text in texts.items()}
        except pa.ArrowInvalid as error:
            raise ValueError(f"The folders of {path} do not fit field_types: {error}.") from None
