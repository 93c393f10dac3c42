"""Paths deep inside Ray that programs import public names from."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    f"skate.dashboard.modules.job.{module}": "skate.job_submission" for module in ("common", "pydantic_models", "sdk")
} | {"skate.experimental.state.api": "skate.util.state"}


class MovedFinder:
    """Supplies each module's new home, and empty parents. Like `RefusalFinder`, it answers to `skate.*`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if any(f"{old}.".startswith(f"{name}.") for old in MOVED):
            return ModuleSpec(name, self, is_package=name not in MOVED)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Ask for a blank module."""

    def exec_module(self, blank: ModuleType) -> None:
        if home := MOVED.get(blank.__name__):
            sys.modules[blank.__name__] = importlib.import_module(home)
