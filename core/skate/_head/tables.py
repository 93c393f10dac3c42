"""The key-value store and the registries of names."""

from __future__ import annotations

from typing import Generic, TypeVar

from skate._wire import limits
from skate._wire import messages as m

T = TypeVar("T")


class KeyValues:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._bytes = 0

    def answer(self, question: m.KvPut | m.KvGet | m.KvDelete | m.KvKeys) -> object:
        match question:
            case m.KvPut(key, value, overwrite):
                return self.put(key, value, overwrite)
            case m.KvGet(key):
                return self.get(key)
            case m.KvDelete(key):
                return self.delete(key)
            case m.KvKeys(prefix):
                return self.keys(prefix)

    def put(self, key: str, value: bytes, overwrite: bool) -> bool | m.Failure:
        """Return whether the value was stored."""
        old = self._values.get(key)
        if old is not None and not overwrite:
            return False
        growth = len(key) + len(value) if old is None else len(value) - len(old)
        if self._bytes + growth > limits.KV_TOTAL_BYTES:
            return m.Failure(
                "RaySystemError",
                f"The key-value store is full: it holds {self._bytes:,} of {limits.KV_TOTAL_BYTES:,} bytes. "
                "Delete keys, or keep large values with skate.put().",
            )
        self._values[key] = value
        self._bytes += growth
        return True

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def keys(self, prefix: str) -> list[str]:
        return sorted(key for key in self._values if key.startswith(prefix))

    def delete(self, key: str) -> bool:
        if (value := self._values.pop(key, None)) is None:
            return False
        self._bytes -= len(key) + len(value)
        return True


class Names(Generic[T]):
    """Who has each name, by namespace."""

    def __init__(self) -> None:
        self._owners: dict[tuple[str, str], T] = {}

    def claim(self, namespace: str, name: str, claimant: T) -> T:
        """Return the name's owner, which is the claimant unless the name was taken."""
        return self._owners.setdefault((namespace, name), claimant)

    def find(self, namespace: str, name: str) -> T | None:
        return self._owners.get((namespace, name))

    def release(self, namespace: str, name: str) -> None:
        del self._owners[namespace, name]

    def all(self) -> list[tuple[str, str]]:
        return list(self._owners)
