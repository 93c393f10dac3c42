"""The messages that start a node, a job or a worker, and that tell of a worker's end."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from skate._wire.messages import Env, Message


class NodeConfig(Message):
    session_dir: str
    spill_dir: str
    address: str
    num_cpus: float | None = None
    num_gpus: int | None = None
    memory: int | None = None
    resources: dict[str, float] = {}  # noqa: RUF012 (msgspec copies mutable defaults)
    store_bytes: int | None = None
    spill_quota: int | None = None
    memory_limit: int | None = None


class JobConfig(Message):
    namespace: str
    sys_path: list[str]
    cwd: str
    log_to_driver: bool


class Welcome(Message):
    """Tells a driver or worker who it is. A driver's comes with the descriptors of the store and of its output."""

    client: bytes
    job: str
    node: str
    namespace: str
    session_dir: str
    spill_dir: str
    address: str


class Refusal(Message):
    """Why the node could not start."""

    text: str


class Setup(Message):
    """What turns a fresh process into one job's worker."""

    welcome: Welcome
    sys_path: list[str]
    cwd: str
    env: Env
    gpus: tuple[str, ...] | None
    """None when the node manages no GPUs."""
    threads: int
    descriptor_limit: int
    umask: int
    store: tuple[int, int]
    """The descriptors of the arena and the spill file, which every worker inherits."""


class WorkerDescriptors(NamedTuple):
    link: int
    channel: int
    tickets: int
    stdout: int
    stderr: int


TICKET_BYTES = 8


class Spawn(Message):
    """Comes with the worker's descriptors."""

    setup: Setup
    by_exec: bool


class Stop(Message):
    worker: bytes


class Serving(Message):
    """The server has imported its modules, and is still safe to fork."""


class Spawned(Message):
    worker: bytes
    pid: int


class Exited(Message):
    worker: bytes
    how: str
    stack: str = ""


ToServer: TypeAlias = Spawn | Stop
FromServer: TypeAlias = Serving | Spawned | Exited

PRELOADABLE = ("numpy", "pandas", "pyarrow", "scipy.stats", "sklearn", "torch", "torch._dynamo", "asyncio")
"""Modules that a fork server may import for its workers. None of them computes, or opens a device, on import."""
