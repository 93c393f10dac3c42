"""Finds a node on this machine, and asks it questions. It needs no `init`, and starts no job."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
from collections.abc import Iterator
from typing import Any

import msgspec

from skate import _engine, _session
from skate._client.engine import ClientEngine
from skate._client.joining import join_cluster
from skate._cluster import records
from skate._cluster.addresses import parse_address
from skate._cluster.folders import root_path, session_socket
from skate._engine import GroupInfo, NodeInfo
from skate._wire import messages as m
from skate._wire.framing import READ_BYTES, Decoder, frame

DEFAULT_TIMEOUT_S = 30.0


class Observer:
    """Threads take turns with it."""

    def __init__(self, session_dir: str, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        self.session_dir, self._timeout_s = session_dir, timeout_s
        self._decoder, self._lock, self._number = Decoder[m.Reply](m.Reply), threading.Lock(), 0
        self.silent: set[str] = set()
        """The nodes that have failed to answer."""
        with session_socket(session_dir, "observers") as (self._socket, name):
            try:
                self._socket.settimeout(timeout_s)
                self._socket.connect(name)
            except OSError as error:
                self._socket.close()
                raise ConnectionError(f"No cluster is running in {session_dir}: {error.strerror}.") from None

    def close(self) -> None:
        self._socket.close()

    def ask(self, question: m.Inspect | m.ListNodes | m.ListGroups | m.KvGet | m.KvKeys) -> Any:
        with self._lock:
            self._number += 1
            try:
                self._socket.sendall(frame([m.Observe(self._number, question)]))
                while chunk := self._socket.recv(READ_BYTES):
                    for reply in self._decoder.feed(chunk):
                        if reply.number == self._number:  # any other answers a question that timed out
                            if reply.failure is not None:
                                raise reply.failure.as_error()
                            return reply.value
            except TimeoutError:
                raise TimeoutError(f"The cluster has not answered within {self._timeout_s:g} s.") from None
        raise ConnectionError("The cluster has ended.")

    def reports(self, topic: str, node: str | None = None, **arguments: Any) -> dict[str, Any]:
        """By node."""
        answers = self.ask(m.Inspect(topic, arguments, None if node is None else from_hex(node)))
        self.silent |= {id.hex() for id, report in answers.items() if report is None}
        return {id.hex(): report for id, report in answers.items() if report is not None}

    def nodes(self) -> list[NodeInfo]:
        return [NodeInfo(*fields) for fields in self.ask(m.ListNodes())]

    def groups(self) -> list[GroupInfo]:
        return [GroupInfo(*fields) for fields in self.ask(m.ListGroups(None))]

    def values(self, prefix: str) -> dict[str, bytes]:
        """What `util.kv` has under these keys."""
        found = {key: self.ask(m.KvGet(key)) for key in sorted(self.ask(m.KvKeys(prefix)))}
        return {key: value for key, value in found.items() if value is not None}

    def processes(self, wants_stacks: bool = False) -> list[dict[str, Any]]:
        return [
            row | {"node_id": node, "waits": msgspec.convert(row["waits"], list[m.Wait])}
            for node, rows in self.reports("processes", wants_stacks=wants_stacks).items()
            for row in rows
        ]


def from_hex(id: str) -> bytes:
    try:
        return bytes.fromhex(id)
    except ValueError:
        raise ValueError(f"{id!r} is not an id. Ids are hexadecimal, as `skate list` shows them.") from None


@contextlib.contextmanager
def observing(address: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S) -> Iterator[Observer]:
    """`address` is a head's, or a private cluster's folder. The default is this program's, or this machine's."""
    with contextlib.ExitStack() as stack:
        named = address or os.environ.get("SKATE_ADDRESS") or os.environ.get("RAY_ADDRESS")
        if address is None and _engine.current is not None:
            folder = own_folder()
        elif not (folder := _find(named)):
            engine = join_cluster(named or "", {"is_tool": True})
            stack.callback(engine.shutdown)
            folder = engine.welcome.session_dir
        yield stack.enter_context(contextlib.closing(Observer(folder, timeout_s)))


def own_folder() -> str:
    if not isinstance(engine := _session.connected_engine(), ClientEngine):
        raise NotImplementedError(
            "Only Skate's own clusters can be observed. On the Ray engine, use Ray's dashboard and ray.util.state. "
            "In local mode, use a debugger."
        )
    return engine.welcome.session_dir


def _find(address: str | None) -> str:
    """Empty if the cluster has no node here."""
    if address is not None and os.path.isdir(address):
        return address
    running = records.running()
    if address is not None and address.startswith(("http://", "https://")):
        if server := next((one for one in running if one.address == address.rstrip("/")), None):
            return server.session_dir
        raise ValueError(f"{address} is not a dashboard on this machine. Give the head's HOST:PORT.")
    if address not in (None, "auto", "local"):
        node = records.local_node(parse_address(address or ""))
        return node.session_dir if node else ""
    choices = {one.cluster: one.session_dir for one in running if one.role in ("head", "node") and address != "local"}
    sockets = glob.glob(f"{glob.escape(root_path(None))}/session-*/observers")
    for folder in sorted({*map(os.path.dirname, sockets)} - {one.session_dir for one in running}):
        with contextlib.suppress(OSError), contextlib.closing(Observer(folder, 2)) as observer:
            for report in observer.reports("drivers").values():
                choices |= {f"{folder}  # {row['entrypoint']:.80}": folder for row in report["rows"]}
    if not choices:
        raise ConnectionError(
            "No cluster is running on this machine. To look at one elsewhere, give its head's address."
        )
    if len(choices) > 1:
        listed = "".join(f"\n  --address {choice}" for choice in choices)
        raise ConnectionError(f"{len(choices)} clusters are running on this machine. Choose one:{listed}")
    return choices.popitem()[1]
