"""Skate's parts of the Ray cluster's key-value store."""

from __future__ import annotations

from ray.experimental import internal_kv

_PREFIX = ":"
"""Ray reserves some beginnings of keys."""


class Table:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    @staticmethod
    def locate(key: str) -> bytes:
        return (_PREFIX + key).encode()

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Return whether the value was stored."""
        existed = internal_kv._internal_kv_put(self.locate(key), value, overwrite, namespace=self.namespace)
        return overwrite or not existed

    def get(self, key: str) -> bytes | None:
        value: bytes | None = internal_kv._internal_kv_get(self.locate(key), namespace=self.namespace)
        return value

    def delete(self, key: str) -> bool:
        return bool(internal_kv._internal_kv_del(self.locate(key), namespace=self.namespace))

    def keys(self, prefix: str) -> list[str]:
        found = internal_kv._internal_kv_list(self.locate(prefix), namespace=self.namespace)
        return [key.decode().removeprefix(_PREFIX) for key in found]
