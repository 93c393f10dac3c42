"""A cluster of several real nodes on this machine, for tests."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from typing import Any

from skate import _engine, _session
from skate._checks import check_keywords
from skate._client.joining import join_cluster
from skate._cluster.addresses import parse_address
from skate._cluster.launch import NODE_OPTIONS, start_node
from skate._cluster.records import Record
from skate._cluster.tokens import new_token
from skate._wire.launch import Membership

__all__ = ["Cluster", "Node"]

_PATIENCE_S = 30.0
_GRACE_S = 10.0
_INIT_NAMES = {name: name for name in (*NODE_OPTIONS, "_system_config")} | {
    "memory": "_memory",
    "temp_dir": "_temp_dir",
}
_CHECKS = {name: _session._CHECKS[theirs] for name, theirs in _INIT_NAMES.items()}


class Node:
    """What `Cluster.add_node` returns."""

    def __init__(self, process: subprocess.Popen[bytes], record: Record) -> None:
        self._process = process
        self.node_id = self.unique_id = record.node
        self.address = record.address
        self.pid = record.pid

    def __repr__(self) -> str:
        return f"Node({self.node_id}, address={self.address!r}, pid={self.pid})"


class Cluster:
    """Its nodes listen on loopback, share a token that is never saved, and cannot outlive this process."""

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: Mapping[str, Any] | None = None,
        shutdown_at_exit: bool = True,
    ) -> None:
        if not initialize_head and (connect or head_node_args):
            raise ValueError(f"{'connect' if connect else 'head_node_args'} needs a head. Pass initialize_head=True.")
        self.head_node: Node | None = None
        self._workers: list[Node] = []
        self._started: list[Node] = []
        self._token = new_token()
        self._address: str | None = None
        self._ends_at_exit = shutdown_at_exit
        with contextlib.ExitStack() as undo:
            undo.callback(self.shutdown)
            if initialize_head:
                self.add_node(**(head_node_args or {}))
            if connect:
                self.connect()
            undo.pop_all()

    @property
    def address(self) -> str | None:
        """What to give `init`, while there is a head."""
        return None if self.head_node is None else self.head_node.address

    @property
    def worker_nodes(self) -> set[Node]:
        return set(self._workers)

    def list_all_nodes(self) -> list[Node]:
        """The head, then the others in the order that they were added."""
        return [node for node in (self.head_node, *self._workers) if node is not None]

    def add_node(self, wait: bool = True, **options: Any) -> Node:
        """Start a node, which is the head if there is none. It has joined on return, whatever `wait` says."""
        check_keywords("node option", options, _CHECKS, ("include_dashboard", "labels"))
        given = {_INIT_NAMES[name]: value for name, value in options.items() if name in _CHECKS and value is not None}
        head = None if self.address is None else parse_address(self.address)
        membership = Membership(self._token, head, ("127.0.0.1", 0), _PATIENCE_S, os.getpid())
        node = Node(*start_node({"num_cpus": 1, "num_gpus": 0} | given, membership))
        if self._ends_at_exit and not self._started:
            atexit.register(self.shutdown)
        self._started.append(node)
        if head is None:
            self.head_node, self._address = node, node.address
        else:
            self._workers.append(node)
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """Stop a node, or kill it as a crash would, and return once its process has gone."""
        if node not in self.list_all_nodes():
            raise ValueError(f"{node!r} is not in this cluster. Pass one that add_node() returned, and only once.")
        _end([node], allow_graceful)
        if node is self.head_node:
            self.head_node = None
        else:
            self._workers.remove(node)

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Return once the nodes that the cluster counts as alive are those whose processes are running."""
        deadline = time.monotonic() + timeout
        with self._joined() as engine:
            while True:
                alive = {node.id for node in engine.nodes() if node.alive}
                wrong = [node for node in self._started if (node.node_id in alive) != (node._process.poll() is None)]
                if not wrong:
                    return
                if time.monotonic() > deadline:
                    state = "alive, though it has ended" if wrong[0].node_id in alive else "dead, though it is running"
                    raise TimeoutError(f"After {timeout} s, the cluster still counts {wrong[0]!r} as {state}.")
                time.sleep(0.02)

    def connect(self, namespace: str | None = None) -> None:
        """Make this process one of the cluster's drivers."""
        _session.init(self._head_address(), namespace=namespace, ignore_reinit_error=self._is_connected())

    def shutdown(self) -> None:
        """Disconnect this process, if it is one of the drivers, and stop every node."""
        atexit.unregister(self.shutdown)
        try:
            if self._is_connected():
                _session.shutdown()
        finally:
            _end([node for node in self._started if node is not self.head_node], gracefully=True)
            _end(self._started, gracefully=True)
            self.head_node, self._address, self._workers, self._started = None, None, [], []

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _head_address(self) -> str:
        if self.address is None:
            raise RuntimeError("This cluster has no head. Call add_node() first.")
        return self.address

    def _is_connected(self) -> bool:
        return _engine.current is not None and _engine.current.context().address == self._address

    @contextlib.contextmanager
    def _joined(self) -> Iterator[_engine.Engine]:
        address = self._head_address()
        if self._is_connected():
            yield _session.connected_engine()
        else:
            engine = join_cluster(address, {"log_to_driver": False})
            try:
                yield engine
            finally:
                engine.shutdown()


def _end(nodes: list[Node], gracefully: bool) -> None:
    processes = [node._process for node in nodes]
    for process in processes:
        process.send_signal(signal.SIGTERM if gracefully else signal.SIGKILL)
        process.send_signal(signal.SIGCONT)  # a test may have frozen it
    for process in processes:
        try:
            process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
