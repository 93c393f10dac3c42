"""Imports the packages that the core does not install, and says how to get those that are missing."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType

_DATA = {"numpy", "pandas", "pyarrow", "rich"}
_TRAIN = {*_DATA, "torch"}
_TUNE = {*_DATA, "optuna", "plotly", "yaml"}
_WEB = {"fastapi", "httptools", "starlette", "uvicorn", "uvloop", "websockets"}
_SERVE = {*_WEB, "prometheus_client", "watchfiles", "yaml"}

EXTRAS = {
    "data": {*_DATA, "openpyxl"},
    "fleet": {*_DATA, *_SERVE, "openpyxl", "plotly", "sklearn", "statsforecast"},
    "rl": {*_TRAIN, *_TUNE, "gymnasium", "matplotlib"},
    "serve": _SERVE,
    "train": _TRAIN,
    "tune": _TUNE,
}
"""What each library's extra makes importable."""

DISTRIBUTIONS = {
    "PIL": "pillow",
    "lance": "pylance",
    "prometheus_client": "prometheus-client",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
"""What pip calls a package, where that is not its own name."""


def require(module: str, extra: str | None = None) -> ModuleType:
    """Import a module that comes with an extra or, without one, that the user installs by name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != (package := module.partition(".")[0]):
            raise
        raise _missing(package, extra) from None


def check_installed(extra: str, *packages: str) -> None:
    """Raise if any of these, or by default any of the extra's packages, is missing. It loads none of them."""
    for package in packages or sorted(EXTRAS[extra]):
        if not importlib.util.find_spec(package):
            raise _missing(package, extra)


def _missing(package: str, extra: str | None) -> ModuleNotFoundError:
    """The command names all that the extra lacks, and never Skate itself, whose name on PyPI is not ours."""
    lacking = {package, *(other for other in EXTRAS.get(extra or "", ()) if not importlib.util.find_spec(other))}
    command = f"pip install {' '.join(sorted(DISTRIBUTIONS.get(name, name) for name in lacking))}"
    remedy = f"`{command}`"
    if "statsforecast" in lacking and sys.version_info >= (3, 15):
        remedy = f"`{command} && pip install --upgrade pandas`, as the pandas that it asks for crashes on this Python"
    elif extra:
        remedy += f', or `pip install ".[{extra}]"` in a clone of Skate'
    user = f"skate.{extra}" if extra else "This"
    return ModuleNotFoundError(f"{user} needs {package}, which is not installed. Run {remedy}.", name=package)
