"""Merges a `runtime_env` with its parent's, and takes copies of the folders that it names."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
from msgspec.structs import replace

from skate._wire.messages import Env

_CACHED = 256


class Environments:
    def __init__(self, base: Env, packages: str, share: Callable[[str], object]) -> None:
        self.base, self._packages, self._share = base, packages, share
        self._staged: dict[tuple[object, ...], str] = {}
        self._origins: dict[str, tuple[str, Any, tuple[str, ...]]] = {}
        """What each package was copied from."""

    def resolve(self, given: Mapping[str, Any]) -> Env:
        given = {key: value for key, value in given.items() if value is not None}
        if not given:
            return self.base
        declared = json.loads(self.base.declared)
        fields: dict[str, Any] = {}
        inherited = tuple(declared.get("excludes", ()))
        excludes = tuple(given.get("excludes", inherited))
        if excludes != inherited and self.base.packages() and given.keys().isdisjoint(("working_dir", "py_modules")):
            raise ValueError(
                "excludes cannot change the working_dir or py_modules that are inherited, which are copied already. "
                "Give it in the same runtime_env as those."
            )
        if "env_vars" in given:
            fields["env_vars"] = _merge_variables(dict(self.base.env_vars), given["env_vars"])
            given["env_vars"] = {**declared.get("env_vars", {}), **given["env_vars"]}
        if "working_dir" in given:
            fields["working_dir"] = self._stage("working_dir", given["working_dir"], excludes)
        if "py_modules" in given:
            fields["py_modules"] = tuple(self._stage("py_modules", item, excludes) for item in given["py_modules"])
        if "pip" in given or "uv" in given:
            fields["pip"] = _requirements(given.get("pip") or given.get("uv") or ())
        if "worker_process_setup_hook" in given:
            fields["setup_hook"] = cloudpickle.dumps(given["worker_process_setup_hook"])
        return replace(self.base, **fields, declared=json.dumps(declared | given, default=_plain, sort_keys=True))

    def ships(self, path: str) -> bool:
        """Whether a file is in one of the folders that all of the program's workers have a copy of."""
        return any(f"{path}/".startswith(f"{self._origins[package][1]}/") for package in self.base.packages())

    def next_version(self) -> None:
        """A module was reloaded, so the folders that may hold it are copied again."""
        self._staged.clear()
        fresh = {package: self._stage(*self._origins[package]) for package in self.base.packages()}
        self.base = replace(
            self.base,
            working_dir=self.base.working_dir and fresh[self.base.working_dir],
            py_modules=tuple(fresh[package] for package in self.base.py_modules),
            code_version=self.base.code_version + 1,
        )

    def _stage(self, key: str, source: Any, excludes: tuple[str, ...]) -> str:
        """A folder is read once, when it is first named."""
        from skate._client import packages

        path = packages.locate(source)
        if (key, path, excludes) not in self._staged:
            if len(self._staged) >= _CACHED:
                self._staged.clear()
            self._share(package := packages.stage(key, path, excludes, self._packages))
            self._staged[key, path, excludes], self._origins[package] = package, (key, path, excludes)
        return self._staged[key, path, excludes]


def _merge_variables(parent: dict[str, str], child: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """What the parent does not define is left for the worker to expand."""
    merged = dict(parent)
    for name, text in child.items():
        for known, value in parent.items():
            text = text.replace(f"${{{known}}}", value)
        merged[name] = text
    return tuple(sorted(merged.items()))


def _requirements(given: Any) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        given = given.get("packages") or ()
    if isinstance(given, str | os.PathLike):
        try:
            with open(given, encoding="utf-8-sig") as file:
                given = file.read().splitlines()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"pip must be a list of packages, or a requirements file in UTF-8: {error}") from None
    return tuple(line for line in map(str.strip, given) if line and not line.startswith("#"))


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "__name__", type(value).__name__)
