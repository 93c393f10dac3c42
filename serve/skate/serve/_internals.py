"""The error for a release of a library that lacks something undocumented which Serve relies on."""

from __future__ import annotations

import importlib.metadata


def unknown_internals(package: str, name: str) -> str:
    version = importlib.metadata.version(package)
    return (
        f"Serve relies on {name}, which is missing or different in {package} {version}. "
        f'Install an earlier release with `pip install "{package}<{version}"`, or a later Skate.'
    )
