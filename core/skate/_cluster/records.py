"""What this user has running on this machine: one small file for each process, locked for as long as it lives.

A record is trusted only while its lock is held, so a process id that has been used again is never taken for Skate's.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import tempfile
from typing import Literal

import msgspec

from skate._cluster.addresses import is_loopback
from skate._cluster.folders import user_root
from skate._version import __version__

FORMAT = 1
VERSIONS = f"Skate {__version__} on Python {sys.version.split()[0]}"


def _process_table() -> str:
    """Names the table that process ids refer to. Containers and machines may share a temp folder, but not that."""
    if sys.platform != "linux":
        return socket.gethostname()
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"


class Record(msgspec.Struct):
    role: Literal["head", "node", "driver", "http"]
    """A "driver" is the node that `init` starts on a machine that has none."""
    cluster: str
    """The head's HOST:PORT."""
    address: str
    """Its own HOST:PORT, or its URL."""
    session_dir: str
    node: str = ""
    parent: int | None = None
    """The program that it belongs to and ends with, if `skate start` did not start it."""
    pid: int = msgspec.field(default_factory=os.getpid)
    process_table: str = msgspec.field(default_factory=_process_table)
    versions: str = VERSIONS
    format: int = FORMAT

    def dumps(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def loads(data: bytes) -> Record:
        return msgspec.json.decode(data, type=Record)


def mismatch(who: str, theirs: str, clusters: str) -> str:
    return f"{who} runs {theirs}, but the cluster runs {clusters}. Install the same versions on every machine."


def publish(record: Record) -> None:
    """It stands until this process ends."""
    descriptor, draft = tempfile.mkstemp(".draft", dir=_folder())
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, record.dumps())
    os.rename(draft, draft.removesuffix(".draft") + ".json")


def running() -> list[Record]:
    """Newest first. Records of processes that have gone are cleared away."""
    found = []
    for entry in os.scandir(_folder()):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(entry.path, "rb") as file:
            if entry.name.endswith(".json"):
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(entry.path)
                except BlockingIOError:
                    found.append((entry.stat().st_mtime_ns, Record.loads(file.read())))
    here = _process_table()
    return [record for _, record in sorted(found, key=lambda pair: -pair[0]) if record.process_table == here]


def local_node(head: tuple[str, int] | None = None) -> Record | None:
    """A node here of the cluster with this head, if there is one.

    With no head given, the cluster is the one whose task started this process, or else the latest of `skate start`.
    """
    nodes = [record for record in running() if record.role in ("head", "node")]
    if head is None:
        candidates = [*_above_this_process(nodes), *(one for one in nodes if one.parent is None)]
        wanted = candidates[0].cluster if candidates else None
    else:
        heads_here = (one.cluster for one in nodes if one.role == "head" and one.cluster.endswith(f":{head[1]}"))
        wanted = "{}:{}".format(*head)
        wanted = next(heads_here, wanted) if is_loopback(head[0]) else wanted
    return min((one for one in nodes if one.cluster == wanted), key=lambda one: one.role != "head", default=None)


def _above_this_process(nodes: list[Record]) -> list[Record]:
    if len(nodes) < 2 and all(one.parent is None for one in nodes):  # there is nothing to choose
        return []
    import psutil

    ancestors = {process.pid for process in psutil.Process().parents()}
    return [one for one in nodes if one.pid in ancestors]


def _folder() -> str:
    folder = f"{user_root(None)}/running"
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder
