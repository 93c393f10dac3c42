"""Runs joblib's work, and so scikit-learn's, as tasks."""

from __future__ import annotations

__all__ = ["register_ray"]


def register_ray() -> None:
    """Register the joblib backend, as both "ray" and "skate". Skate starts when it is first used."""
    try:
        from joblib import register_parallel_backend
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("The joblib backend needs joblib. Install it with: pip install joblib") from error
    from skate.util._joblib_backend import SkateBackend

    for name in ("ray", "skate"):
        register_parallel_backend(name, SkateBackend)
