"""Skate runs Python functions and classes in parallel, with Ray's interface."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# The libraries live in folders of their own beside this one's.
__path__ = pkgutil.extend_path(__path__, __name__)

from skate import _sources, actor, exceptions
from skate._api import (
    as_completed,
    available_resources,
    cancel,
    cluster_resources,
    get,
    get_actor,
    get_gpu_ids,
    kill,
    nodes,
    put,
    remote,
    wait,
)
from skate._refs import ObjectRef, ObjectRefGenerator
from skate._session import init, is_initialized, shutdown
from skate._version import __version__
from skate.actor import method
from skate.runtime_context import get_runtime_context

_sources.install()

ObjectID = ObjectRef

__all__ = [
    "ObjectID",
    "ObjectRef",
    "ObjectRefGenerator",
    "__version__",
    "actor",
    "alias_ray",
    "as_completed",
    "available_resources",
    "cancel",
    "cloudpickle",
    "cluster_resources",
    "exceptions",
    "explain",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "map",
    "method",
    "nodes",
    "put",
    "remote",
    "shutdown",
    "timeline",
    "util",
    "wait",
]

_MODULES = {
    "air",
    "cloudpickle",
    "cluster_utils",
    "data",
    "fleet",
    "job_submission",
    "rl",
    "serve",
    "train",
    "tune",
    "util",
}
_HOMES = {
    "alias_ray": "skate._compat",
    "explain": "skate._observe.explaining",
    "map": "skate._map",
    "timeline": "skate._observe.timeline",
}

if TYPE_CHECKING:
    from skate import cloudpickle, util
    from skate import cluster_utils as cluster_utils
    from skate import job_submission as job_submission
    from skate._compat import alias_ray
    from skate._map import map
    from skate._observe.explaining import explain
    from skate._observe.timeline import timeline
else:

    def __getattr__(name: str) -> Any:
        """Load what a first task does not need on first use."""
        if name in _MODULES:
            return importlib.import_module(f"skate.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'skate' has no attribute {name!r}")
