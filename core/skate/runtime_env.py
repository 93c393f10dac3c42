"""The environment that a job, task or actor runs in."""

from __future__ import annotations

import os
import types
from collections.abc import Mapping
from typing import Any

from skate._checks import Check, check_keywords

__all__ = ["RuntimeEnv"]


class RuntimeEnv(dict[str, Any]):
    """A checked dict. docs/reference.md describes its keys."""

    def __init__(self, **fields: Any) -> None:
        check_keywords("runtime_env key", fields, _CHECKS, _UNSUPPORTED)
        if fields.get("pip") and fields.get("uv"):
            raise ValueError("A runtime_env can have pip or uv, not both.")
        super().__init__({key: value for key, value in fields.items() if value is not None})

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


def _check_env_vars(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict of strings, not {value!r}.")
    for key, text in value.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"{name} must hold strings, but has {key!r}: {text!r}. Wrap it in str().")
        if not key or "=" in key or "\0" in key + text:
            raise ValueError(f"{name} has the name {key!r}. A name cannot be empty or hold '=', nor either a NUL.")


def _check_path(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    if "://" in os.fspath(value):
        raise ValueError(f"Skate does not download a {name} from {value!r}. Fetch it first, and give its local path.")


def _check_strings(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{name} must be a list of strings, not {value!r}.")


def _check_modules(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of modules or paths, not {value!r}.")
    for item in value:
        if not isinstance(item, types.ModuleType):
            _check_path(f"{name} entry", item)


def _check_packages(name: str, value: Any) -> None:
    if isinstance(value, Mapping):
        check_keywords(f"{name} key", value, {"packages": _check_strings}, _UNSUPPORTED_PIP)
    elif not isinstance(value, str | os.PathLike):
        _check_strings(name, value)


def _check_hook(name: str, value: Any) -> None:
    if not callable(value) and not (isinstance(value, str) and "." in value):
        raise TypeError(f'{name} must be a function, or its name as "module.function", not {value!r}.')


_CHECKS: dict[str, Check] = {
    "env_vars": _check_env_vars,
    "working_dir": _check_path,
    "excludes": _check_strings,
    "py_modules": _check_modules,
    "pip": _check_packages,
    "uv": _check_packages,
    "worker_process_setup_hook": _check_hook,
}
_UNSUPPORTED = ("conda", "container", "image_uri", "java_jars", "nsight", "py_executable", "config")
_UNSUPPORTED_PIP = ("pip_check", "pip_version", "pip_install_options", "uv_version", "uv_pip_install_options")
