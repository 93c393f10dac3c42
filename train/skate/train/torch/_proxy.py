"""The base of what takes the place of a user's sampler or dataset."""

from __future__ import annotations

from typing import Any


class Proxy:
    """Reads and sets the attributes of `original`, apart from those given to the constructor."""

    original: Any

    def __init__(self, original: Any, **own: Any) -> None:
        vars(self).update(own, original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)  # which a copy lacks while it is being made

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.original, name, value)
