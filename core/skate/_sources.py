"""Keeps a program's own modules at one version, whatever happens to their files while it runs.

An import hook shows each such module's source to `choose`, and runs the source that it returns. In a driver that only
notes what was imported. A worker asks its cluster for the version that the rest of the program has.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

_STANDARD_LIBRARY = os.path.dirname(os.__file__)

imported: dict[str, bytes] = {}
"""The source that this process runs, by path."""
news: deque[str] = deque()
"""The paths in `imported` that are new or have changed. The driver's engine takes them."""


def note(path: str, source: bytes, is_reload: bool = False) -> bytes:
    if imported.get(path) != source and (path not in imported or _compiles(path, source)):
        imported[path] = source
        news.append(path)
    return source


def _compiles(path: str, source: bytes) -> bool:
    """A reload that meets a syntax error leaves the module as it was."""
    try:
        compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return True


choose: Callable[[str, bytes, bool], bytes] = note
"""Given a module's path, what is there now and whether this is a reload, it returns the source to run."""


class _PinnedLoader(SourceFileLoader):
    """Loads a module whose file has been edited from the source that it had."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str | None) -> CodeType:
        return self.source_to_code(self._source, self.path)


class _Finder:
    """Finds what the finders after it would, and lets `choose` see the program's own modules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if type(loader := spec.loader) is SourceFileLoader and _is_own(name, loader.path):
                    with contextlib.suppress(OSError):  # the loader will say so
                        on_disk = loader.get_data(loader.path)
                        if (source := choose(loader.path, on_disk, target is not None)) != on_disk:
                            spec.loader = _PinnedLoader(name, loader.path, source)
                return spec
        return None


def _is_own(name: str, path: str) -> bool:
    """Whether a module is the program's, rather than Python's, Skate's or an installed package's."""
    if name.partition(".")[0] in ("skate", "__main__") or not path.isprintable():
        return False
    levels = name.count(".") + 1 + path.endswith("/__init__.py")
    return not _is_installation(path.rsplit("/", levels)[0])


@functools.cache
def _is_installation(folder: str) -> bool:
    if folder == _STANDARD_LIBRARY or not {"site-packages", "dist-packages"}.isdisjoint(folder.split("/")):
        return True
    with contextlib.suppress(OSError):  # as `pip install --target` leaves it
        return any(entry.endswith(".dist-info") for entry in os.listdir(folder))
    return False


def _note_file(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        note(path, file.read())


def _follow_autoreload(*_: object) -> None:
    """IPython's autoreload can patch a module's functions without importing it again."""
    if "IPython.extensions.autoreload" in sys.modules:
        for path in list(imported):
            _note_file(path)


def _loaded_paths() -> set[str]:
    # Asking a lazy module for an attribute would load it.
    specs = [vars(module).get("__spec__") for module in list(sys.modules.values()) if type(module) is ModuleType]
    return {
        spec.loader.path
        for spec in specs
        if spec and type(spec.loader) is SourceFileLoader and _is_own(spec.name, spec.loader.path)
    }


def forget_unloaded() -> None:
    for path in imported.keys() - _loaded_paths() if imported else ():
        del imported[path]


def install() -> None:
    """Note the modules that are loaded already, and watch for more."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
    for path in _loaded_paths():
        _note_file(path)
    if (shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()) is not None:
        shell.events.register("pre_run_cell", _follow_autoreload)
