"""Lets a program say what its workers are about to import."""

from __future__ import annotations

from skate._session import running_engine


def preload(*packages: str) -> None:
    """Have this node import these packages once, before it starts any more workers. It returns without waiting.

    It is only advice: a package that is not safe to fork with is left for each worker to import.
    """
    for name in packages:
        if not isinstance(name, str):
            raise TypeError(f'preload() takes names, as in preload("torch", "pandas"), not {name!r}.')
    running_engine().preload(list(packages))
