"""The messages that start a node, a job or a worker, and that tell of a worker's end."""

from __future__ import annotations

import signal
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
    aliases_ray: bool = False
    pid: int = 0
    entrypoint: str = ""
    """Skate's own tools have none, and are not listed as jobs."""


class Membership(Message):
    """How a node takes part in a cluster of several."""

    token: str
    head: tuple[str, int] | None
    """Where to join. None makes it the head."""
    listen: tuple[str, int] | None
    """None makes it a driver's own node, which only dials out and runs nothing."""
    patience_s: float
    parent: int | None
    """A process that it must not outlive."""


class Welcome(Message):
    """Tells a driver or worker who it is. A driver's comes with the descriptors of the store and of its output."""

    client: bytes
    job: str
    node: str
    namespace: str
    session_dir: str
    spill_dir: str
    address: str
    """The head's, with its port if it has one."""
    node_address: str
    head: bytes
    """Empty in a private cluster."""


class Refusal(Message):
    """Why the node could not start."""

    text: str
    kind: str = "ValueError"


class Setup(Message):
    """What turns a fresh process into one job's worker."""

    welcome: Welcome
    sys_path: list[str]
    cwd: str
    aliases_ray: bool
    env: Env
    gpus: tuple[str, ...] | None
    """None when the node manages no GPUs."""
    threads: int
    descriptor_limit: int
    umask: int


def package_folder(session_dir: str, job: str, package: str = "") -> str:
    """Each job has its own copy, since tasks may write to their working directory."""
    return f"{session_dir}/packages/{job}/{package}".rstrip("/")


def scratch_folder(session_dir: str, worker: bytes = b"") -> str:
    """Where the libraries put a worker's temporary files. Whoever needs it makes it."""
    return f"{session_dir}/scratch/{worker.hex()}"


def crash_file(session_dir: str, worker: bytes) -> str:
    """Where a worker writes its stack as it crashes, or when it is sent `STACK_SIGNAL`."""
    return f"{session_dir}/logs/crash-{worker.hex()}"


STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)


class WorkerDescriptors(NamedTuple):
    link: int
    channel: int
    tickets: int
    stdout: int
    stderr: int
    arena: int
    spill: int


TICKET_BYTES = 8


class Spawn(Message):
    """Comes with the worker's descriptors."""

    setup: Setup
    by_exec: bool


class Stop(Message):
    worker: bytes


class Branch(Message):
    """Asks for a copy of the server that imports more. It comes with the copy's socket."""

    modules: list[str]


class Branched(Message):
    """The copy's first words. By then it is the node's child."""

    pid: int


class Serving(Message):
    """The server has imported its modules, and is still safe to fork."""

    modules: list[str]  # the preloadable ones that it has, including those that the others brought along


class Spawned(Message):
    worker: bytes
    pid: int


class Exited(Message):
    worker: bytes
    how: str
    stack: str = ""


ToServer: TypeAlias = Spawn | Stop | Branch
FromServer: TypeAlias = Branched | Serving | Spawned | Exited

PRELOADABLE = (
    *("numpy", "pandas", "pyarrow", "scipy.stats", "sklearn", "torch", "torch._dynamo", "asyncio"),
    *("skate.data.dataset", "skate.fleet.models", "skate.tune._runner", "statsforecast.models"),
    *("skate.rl.algorithms", "skate.serve._replica.actor", "skate.train.torch"),
)
"""Modules that a fork server may import for its workers. On import, none computes, opens a device or makes an id."""
