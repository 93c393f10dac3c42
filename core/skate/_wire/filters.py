"""The filters of `util.state`, which nodes apply to long lists and observers to short ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Filter = tuple[str, str, Any]
"""A field, "=" or "!=", and a value. They are compared as text, in any case."""


def matcher(filters: Sequence[Filter]) -> Callable[[Mapping[str, Any]], bool]:
    tests = [(key, test == "=", str(value).lower()) for key, test, value in filters]
    return lambda row: all((str(row[key]).lower() == value) == is_equal for key, is_equal, value in tests)
