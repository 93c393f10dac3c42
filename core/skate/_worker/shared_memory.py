"""Makes a worker's end remove the blocks of `multiprocessing.shared_memory` that it created, and no others.

Python counts a block as the process's own even if it only attached to it, and would take it away from its creator.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_MODULE = "multiprocessing.shared_memory"


def install() -> None:
    if _MODULE in sys.modules:
        _spare_attached(sys.modules[_MODULE])
    else:  # few tasks use it, and importing it would slow every start
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _spare_attached(module)


def _spare_attached(module: ModuleType) -> None:
    from multiprocessing import resource_tracker

    cls, created = module.SharedMemory, set[str]()
    open_block, unlink_block = cls.__init__, cls.unlink

    @functools.wraps(open_block)
    def __init__(self: Any, name: str | None = None, create: bool = False, size: int = 0, **options: Any) -> None:
        open_block(self, name, create, size, **options)
        if create:
            created.add(self.name)
        elif self.name not in created and options.get("track", True):
            resource_tracker.unregister(f"/{self.name}", "shared_memory")

    @functools.wraps(unlink_block)
    def unlink(self: Any) -> None:
        if self.name not in created and getattr(self, "_track", True):
            resource_tracker.register(f"/{self.name}", "shared_memory")  # it complains of a name that it does not have
        created.discard(self.name)
        unlink_block(self)

    cls.__init__, cls.unlink = __init__, unlink
