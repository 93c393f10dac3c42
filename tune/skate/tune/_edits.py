"""Finds what a trial's function has written into its config, as in `config["depth"] = int(config["depth"])`."""

from __future__ import annotations

import json
from typing import Any

SIMPLE = (type(None), bool, int, float, str)


def is_plain(value: Any) -> bool:
    """Whether JSON gives it back as it is."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    return all(map(is_plain, value)) if type(value) is list else type(value) in SIMPLE


def snapshot(value: Any) -> Any:
    """Nested dicts with each plain leaf as its text, which tells 3 from 3.0, and None for any other."""
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    return json.dumps(value) if is_plain(value) else None


def edits_between(earlier: Any, later: dict[Any, Any]) -> dict[Any, Any]:
    """The plain values that are new in the later snapshot. A model that was put there stays in its process."""
    edits = {}
    for key, new in later.items():
        old = earlier.get(key) if type(earlier) is dict else None
        if type(new) is dict:
            if inner := edits_between(old, new):
                edits[key] = inner
        elif new not in (None, old):
            edits[key] = json.loads(new)
    return edits
