"""The import hook that answers for `ray`, and for each `ray.*` with the very module object of its Skate twin."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from skate._compat.moved import MovedFinder
from skate._compat.names import skate_name
from skate._compat.refusals import RefusalFinder

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

RAY_VERSION = "2.61.0"
"""The release whose interface Skate follows."""

PROXY_PATH = os.path.join(os.path.dirname(__file__), "importable")
"""Holds a `ray` package and nothing else. On PYTHONPATH, it costs a subprocess nothing until that imports `ray`."""

PROXY_FILE = os.path.join(PROXY_PATH, "ray", "__init__.py")


def install() -> None:
    if not any(isinstance(finder, AliasFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, AliasFinder())  # ahead of an installed Ray
        sys.meta_path.extend([MovedFinder(), RefusalFinder()])  # behind Skate's real modules


class AliasFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "ray":
            return importlib.util.spec_from_file_location(name, PROXY_FILE)
        if not name.startswith("ray.") or (twin := importlib.util.find_spec(skate_name(name))) is None:
            return None
        spec = ModuleSpec(name, self, origin=twin.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = twin.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Ask for a blank module. Handing over the twin here would have its `__spec__` overwritten."""

    def exec_module(self, blank: ModuleType) -> None:
        name = blank.__name__
        twin = sys.modules[name] = importlib.import_module(skate_name(name))
        # Importing a submodule binds it on its parent, which would replace a function of the same name, such as
        # `util.placement_group`. A submodule that is in `sys.modules` already is not bound again.
        for child in list(vars(twin)):
            if module := sys.modules.get(f"{twin.__name__}.{child}"):
                sys.modules.setdefault(f"{name}.{child}", module)

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        """Answer `importlib.metadata.version("ray")`. Lists of what is installed stay truthful."""
        if (context.name or "").lower() == "ray":
            yield _ray_distribution()


def _ray_distribution() -> Distribution:
    from importlib.metadata import PathDistribution
    from pathlib import Path

    class Alias(PathDistribution):
        def read_text(self, filename: str | os.PathLike[str]) -> str | None:
            return f"Metadata-Version: 2.1\nName: ray\nVersion: {RAY_VERSION}\n" if filename == "METADATA" else None

    return Alias(Path(PROXY_FILE).parent)
