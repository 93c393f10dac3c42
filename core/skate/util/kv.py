"""A small store of bytes by name, shared by the whole cluster. An entry outlives the process that wrote it."""

from __future__ import annotations

from skate._checks import is_flag, is_text
from skate._session import DASHBOARD_KEY, running_engine
from skate._wire import limits

__all__ = ["delete", "get", "keys", "put"]


def put(key: str, value: bytes, *, overwrite: bool = True) -> bool:
    """Return whether the value was stored. Of several writers with `overwrite=False`, only the first succeeds."""
    _check_key("key", key)
    is_flag("overwrite", overwrite)
    if not isinstance(value, bytes):
        raise TypeError(f"value must be bytes, not {type(value).__name__}. Encode or pickle it first.")
    if len(value) > limits.KV_VALUE_BYTES:
        raise ValueError(
            f"The value for {key!r} has {len(value):,} bytes, and the limit is {limits.KV_VALUE_BYTES:,}. "
            "Keep large values in the object store, with skate.put()."
        )
    return running_engine().kv_put(key, bytes(value), overwrite)


def get(key: str) -> bytes | None:
    """Return the value, or None if the key has none."""
    _check_key("key", key)
    return running_engine().kv_get(key)


def delete(key: str) -> bool:
    """Return whether the key had a value."""
    _check_key("key", key)
    return running_engine().kv_delete(key)


def keys(prefix: str = "") -> list[str]:
    """Return the keys that start with `prefix`, sorted."""
    if prefix != "":
        _check_key("prefix", prefix)
    return sorted(key for key in running_engine().kv_keys(prefix) if key != DASHBOARD_KEY)


def _check_key(name: str, key: str) -> None:
    is_text(name, key)
    if len(key) > limits.KV_KEY_CHARS:
        raise ValueError(f"{name} has {len(key):,} characters, and the limit is {limits.KV_KEY_CHARS:,}.")
