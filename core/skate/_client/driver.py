"""Starts a private cluster, and is its driver."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from typing import Any

from skate._client.engine import ClientEngine
from skate._client.environments import Environments
from skate._client.folders import make_session_dir
from skate._client.printer import print_until_closed
from skate._processes import describe_exit, python_command
from skate._wire.framing import READ_BYTES, Decoder, frame
from skate._wire.launch import JobConfig, NodeConfig, Refusal, Welcome
from skate._wire.messages import Env, Failure, LogLevels
from skate.exceptions import RaySystemError

_levels_probe: Any = logging.getLogger("skate._levels")
"""`logging` empties every logger's cache when any level changes, which is the only cheap sign that one has."""


class DriverEngine(ClientEngine):
    def __init__(
        self,
        connection: socket.socket,
        welcome: Welcome,
        descriptors: list[int],
        env: Env,
        node: subprocess.Popen[bytes],
        folder_lock: int,
    ) -> None:
        *store, output = descriptors
        super().__init__(connection, welcome, store, env)
        self._node, self._folder_lock = node, folder_lock
        self._printer = threading.Thread(target=print_until_closed, args=(output,), name="skate-output", daemon=True)
        self._printer.start()
        self.start()
        self._send_levels()

    def before_call(self) -> None:
        self.report_imports()
        if not _levels_probe._cache:
            self._send_levels()

    def _send_levels(self) -> None:
        _levels_probe.isEnabledFor(logging.CRITICAL)
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        levels = {name: int(getattr(logger, "level", 0)) for name, logger in loggers.items()}
        levels = {name: level for name, level in levels.items() if level or not name}
        self.link.send(LogLevels(levels))

    def explain_end(self) -> Failure:
        how = "closed its connection"
        with contextlib.suppress(subprocess.TimeoutExpired):
            how = describe_exit(self._node.wait(0.5))
        return Failure(
            "NodeDiedError",
            f"The node (pid {self._node.pid}) {how}, and the cluster has ended. Its log is "
            f"{self.welcome.session_dir}/logs/node.log. Call skate.shutdown() and skate.init() to start another.",
        )

    def shutdown(self) -> None:
        self.is_shut_down = True
        self.link.close(Failure("RaySystemError", "The cluster that this belongs to has been shut down."))
        try:
            self._printer.join()
            self._node.wait()
        finally:
            self.store.close()
            os.close(self._folder_lock)


def start_private_cluster(options: dict[str, Any]) -> DriverEngine:
    with contextlib.ExitStack() as undo:
        try:
            folder, lock = make_session_dir(options.get("_temp_dir"))
        except OSError as error:
            raise RaySystemError(f"Cannot make a folder for logs: {error}. Pass another _temp_dir to init().") from None
        undo.callback(os.close, lock)
        connection, theirs = socket.socketpair()
        connection.settimeout(None)  # the program may have set a default
        undo.enter_context(connection)
        with theirs, open(os.open(f"{folder}/logs/node.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)) as log:
            theirs.settimeout(None)
            node = subprocess.Popen(
                python_command("skate._node.main", theirs.fileno(), os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver alone
            )
        undo.callback(node.wait)
        undo.callback(node.kill)
        env = Environments(Env(), folder).resolve(options.get("runtime_env", {}))
        welcome, descriptors = _meet(connection, _node_config(options, folder), _job_config(options))
        undo.pop_all()
    return DriverEngine(connection, welcome, descriptors, env, node, lock)


def _meet(connection: socket.socket, node: NodeConfig, job: JobConfig) -> tuple[Welcome, list[int]]:
    decoder = Decoder[Welcome | Refusal](Welcome | Refusal)
    descriptors: list[int] = []
    with contextlib.suppress(ConnectionError):
        connection.sendall(frame([node, job]))
        while (received := socket.recv_fds(connection, READ_BYTES, 3))[0]:
            descriptors += received[1]
            for descriptor in received[1]:
                os.set_inheritable(descriptor, False)
            for message in decoder.feed(received[0]):
                if isinstance(message, Refusal):
                    raise ValueError(f"Cannot start Skate: {message.text}")
                return message, descriptors
    with open(f"{node.session_dir}/logs/node.log", errors="replace") as log:
        raise RaySystemError(f"The node ended while it was starting.\n{log.read()}")


def _node_config(options: dict[str, Any], folder: str) -> NodeConfig:
    def whole(name: str) -> int | None:
        return int(options[name]) if name in options else None

    spill_dir = os.path.abspath(options.get("object_spilling_directory", folder))
    os.makedirs(spill_dir, exist_ok=True)
    return NodeConfig(
        session_dir=folder,
        address=options.get("_node_ip_address", "127.0.0.1"),
        num_cpus=float(options["num_cpus"]) if "num_cpus" in options else None,
        num_gpus=whole("num_gpus"),
        memory=whole("_memory"),
        resources={name: float(amount) for name, amount in options.get("resources", {}).items()},
        store_bytes=whole("object_store_memory"),
        spill_dir=spill_dir,
        spill_quota=whole("object_spilling_quota"),
        memory_limit=whole("memory_limit"),
    )


def _job_config(options: dict[str, Any]) -> JobConfig:
    namespace = options.get("namespace") or os.urandom(16).hex()
    path = [os.path.abspath(entry) for entry in sys.path]
    return JobConfig(namespace, path, os.getcwd(), options.get("log_to_driver", True))
