"""Starts and stops this process's engine."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from skate import _engine
from skate._checks import Check, check_keywords, is_amount, is_count, is_flag, is_text
from skate._jobs import inheritance
from skate._options import check_resources, check_runtime_env
from skate.exceptions import RaySystemError

logger = logging.getLogger("skate")

DASHBOARD_KEY = "\0dashboard_url"
"""The key under which the head's HTTP server keeps its HOST:PORT. `util.kv` does not list it."""

_lock = threading.RLock()
_dashboard_url: str | None = None


class Session(Mapping[str, Any]):
    """What `init` returns. As a context manager, it shuts Skate down on the way out."""

    def __init__(self, context: _engine.Context, dashboard_url: str | None) -> None:
        self.dashboard_url = dashboard_url
        self.address_info: dict[str, Any] = {
            "address": context.address,
            "gcs_address": context.address,
            "node_id": context.node_id,
            "node_ip_address": context.node_address,
            "session_dir": context.session_dir,
            "webui_url": dashboard_url,
        }

    def __getitem__(self, key: str) -> Any:
        return self.address_info[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.address_info)

    def __len__(self) -> int:
        return len(self.address_info)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        shutdown()

    def disconnect(self) -> None:
        shutdown()

    def __repr__(self) -> str:
        return f"Session({self.address_info})"


def init(
    address: str | None = None,
    *,
    engine: str | None = None,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: dict[str, float] | None = None,
    object_store_memory: float | None = None,
    object_spilling_directory: str | os.PathLike[str] | None = None,
    object_spilling_quota: float | None = None,
    memory_limit: float | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    local_mode: bool = False,
    ignore_reinit_error: bool = False,
    log_to_driver: bool = True,
    configure_logging: bool = True,
    logging_level: int | str | None = None,
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    **others: Any,
) -> Session:
    """Start a private cluster on this machine, or join one. docs/reference.md describes each option."""
    global _dashboard_url
    given = {name: value for name, value in locals().items() if name != "others"} | others
    check_keywords("init option", given, _CHECKS, _UNSUPPORTED)
    with _lock:
        if _engine.current is None:
            if configure_logging and logging_level is not None:
                logger.setLevel(logging_level.upper() if isinstance(logging_level, str) else logging_level)
            options = {name: value for name, value in given.items() if value is not None}
            started = _engine.current = _start(options)
            inheritance.report(started.context())
            _dashboard_url = (started.kv_get(DASHBOARD_KEY) or b"").decode() or None
            if include_dashboard and _is_private(started):
                from skate._http.launch import start_private

                _dashboard_url = start_private(started.context().session_dir, dashboard_host, dashboard_port)
        elif not ignore_reinit_error:
            raise RuntimeError(
                "Skate is already running in this process. Call skate.shutdown() first, "
                "or pass ignore_reinit_error=True to keep using it."
            )
        return Session(_engine.current.context(), _dashboard_url)


def _is_private(engine: _engine.Engine) -> bool:
    return (welcome := getattr(engine, "welcome", None)) is not None and not welcome.head


def _start(options: dict[str, Any]) -> _engine.Engine:
    engine = options.pop("engine", None)
    if options.get("local_mode"):
        if engine == "ray":
            raise ValueError('local_mode runs everything in this process, so it cannot go with engine="ray".')
        from skate._local import LocalEngine

        return LocalEngine(options)
    named = os.environ.get("SKATE_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if named and (not options.get("address") or (options["address"] == "auto" and named != "local")):
        options["address"] = named
    if engine is None and (engine := os.environ.get("SKATE_ENGINE")):
        _is_engine("SKATE_ENGINE", engine)
    if engine == "ray":
        from skate._ray import connect

        return connect(options)
    from skate._cluster.launch import NODE_OPTIONS, has_started_nodes, starting
    from skate._processes import deleted_folder_note

    if note := deleted_folder_note():
        raise FileNotFoundError(f"This program cannot start Skate. {note}")
    options["runtime_env"] = inheritance.inherit(options.get("runtime_env", {}))
    address = options.get("address")
    if not address and options.keys().isdisjoint(NODE_OPTIONS) and has_started_nodes():
        address = "auto"
    if address and address != "local":
        from skate._client.joining import join_cluster

        return join_cluster(address, options)
    with starting("skate._node.main", options) as node:
        from skate._client.driver import meet_private_node  # meanwhile the node is importing too

        return meet_private_node(node, options)


def shutdown(_exiting_interpreter: bool = False) -> None:
    """Leave the cluster, or stop a private one, once workers' output has been printed. `init` may be called again."""
    global _is_exiting
    _is_exiting |= _exiting_interpreter
    with _lock:
        engine = _engine.current
        if engine is not None and not _is_worker:
            _engine.current = None
            engine.shutdown()


def is_initialized() -> bool:
    return _engine.current is not None


def running_engine() -> _engine.Engine:
    """The engine, started with the defaults if need be."""
    if _engine.current is None and not _is_exiting:  # a late `__del__` must not start a cluster
        init(ignore_reinit_error=True)
    return connected_engine()


def connected_engine() -> _engine.Engine:
    if (engine := _engine.current) is None:
        raise RaySystemError("Skate is not running. Call skate.init() first.")
    return engine


_is_worker = _is_exiting = False


def install_worker_engine(engine: _engine.Engine) -> None:
    """A worker's engine is not its tasks' to shut down."""
    global _is_worker
    _engine.current, _is_worker = engine, True


def _forget_after_fork() -> None:
    global _lock, _is_worker
    _engine.current, _is_worker, _lock = None, False, threading.RLock()


os.register_at_fork(after_in_child=_forget_after_fork)
atexit.register(shutdown, _exiting_interpreter=True)


def _is_engine(name: str, value: Any) -> None:
    if value not in ("skate", "ray"):
        raise ValueError(f'{name} must be "skate" or "ray", not {value!r}.')


def _is_path(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}.")


def _is_level(name: str, value: Any) -> None:
    if not isinstance(value, int) and not isinstance(logging.getLevelName(str(value).upper()), int):
        raise ValueError(f'{name} must be a logging level, such as logging.INFO or "info", not {value!r}.')


def _is_whole(name: str, value: Any) -> None:
    is_amount(name, value)
    if value % 1:
        raise ValueError(f"{name} must be a whole number, not {value!r}.")


def _is_size(name: str, value: Any) -> None:
    is_amount(name, value)
    if value < 2**20:
        raise ValueError(f"{name} is in bytes, and must be at least 1 MiB (2**20), not {value!r}.")


def _ignored(name: str, value: Any) -> None:
    """It configures a part of Ray that Skate has no need of, so it cannot change a result."""


_CHECKS: dict[str, Check] = {
    "address": is_text,
    "engine": _is_engine,
    "num_cpus": is_amount,
    "num_gpus": _is_whole,
    "resources": check_resources,
    "object_store_memory": _is_size,
    "object_spilling_directory": _is_path,
    "object_spilling_quota": is_amount,
    "memory_limit": _is_size,
    "namespace": is_text,
    "runtime_env": check_runtime_env,
    "local_mode": is_flag,
    "ignore_reinit_error": is_flag,
    "log_to_driver": is_flag,
    "configure_logging": is_flag,
    "logging_level": _is_level,
    "include_dashboard": is_flag,
    "dashboard_host": is_text,
    "dashboard_port": is_count(0, 65535),
    "_temp_dir": _is_path,
    "_memory": is_amount,
    "_node_ip_address": is_text,
    "logging_format": _ignored,
    "_system_config": _ignored,
    "_redis_password": _ignored,
    "_plasma_directory": _ignored,
    "_metrics_export_port": _ignored,
}
_UNSUPPORTED = ("labels", "job_config", "logging_config", "enable_resource_isolation", "storage")
