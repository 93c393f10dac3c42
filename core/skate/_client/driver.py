"""A program's own engine, on a private cluster that it starts or on one that it joins."""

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
from skate._client.printer import print_until_closed
from skate._client.versions import CodeVersions
from skate._cluster.launch import Starting, ended_early
from skate._processes import describe_exit
from skate._wire.framing import READ_BYTES, Decoder, frame
from skate._wire.launch import JobConfig, Refusal, Welcome
from skate._wire.messages import Env, Failure, LogLevels
from skate.exceptions import RaySystemError

_levels_probe: Any = logging.getLogger("skate._levels")
"""`logging` empties every logger's cache when any level changes, which is the only cheap sign that one has."""


class DriverEngine(ClientEngine):
    is_driver = True

    def __init__(
        self, connection: socket.socket, welcome: Welcome, descriptors: list[int], node: subprocess.Popen[bytes] | None
    ) -> None:
        """`node` is the node's process, if that ends with this driver."""
        *store, output = descriptors
        super().__init__(connection, welcome, store, Env())
        self.catch_up = CodeVersions(self.link, self.environments).catch_up
        self._node = node
        self._printer = threading.Thread(target=print_until_closed, args=(output,), name="skate-output", daemon=True)
        self._printer.start()
        self.start()
        self._send_levels()

    def set_environment(self, runtime_env: dict[str, Any]) -> DriverEngine:
        try:
            self.environments.base = self.environments.resolve(runtime_env)
        except BaseException:
            self.shutdown()
            raise
        return self

    def before_call(self) -> None:
        self.report_imports()
        if not _levels_probe._cache:
            self._send_levels()

    def _send_levels(self) -> None:
        _levels_probe.isEnabledFor(logging.CRITICAL)
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        levels = {name: int(getattr(logger, "level", 0)) for name, logger in loggers.items()}
        self.link.send(LogLevels({name: level for name, level in levels.items() if level or not name}))

    def explain_end(self) -> Failure:
        who, how = "This program's node", "closed its connection"
        if self._node is not None:
            who = f"The node (pid {self._node.pid})"
            with contextlib.suppress(subprocess.TimeoutExpired):
                how = describe_exit(self._node.wait(0.5))
        return Failure(
            "NodeDiedError",
            f"{who} {how}, and the program has no cluster now. Its log is {self.welcome.session_dir}/logs/node.log. "
            "Call skate.shutdown() and skate.init() to begin again.",
        )

    def shutdown(self) -> None:
        self.is_shut_down = True
        if self._node is None:
            self.store.detach_arrays()
        with contextlib.suppress(RaySystemError):
            self.link.send(None)  # which errors it has read, so that they are not reported as unhandled
        self.link.close(Failure("RaySystemError", "The cluster that this belongs to has been shut down."))
        try:
            self._printer.join()
            if self._node is not None:
                self._node.wait()
        finally:
            self.store.close()


def meet_private_node(node: Starting, options: dict[str, Any]) -> DriverEngine:
    if (met := meet(node.connection, [node.config, job_config(options)])) is None:
        raise ended_early(node.config.session_dir)
    return DriverEngine(node.connection, *met, node.process).set_environment(options.get("runtime_env", {}))


def meet(connection: socket.socket, greeting: list[object]) -> tuple[Welcome, list[int]] | None:
    decoder = Decoder[Welcome | Refusal](Welcome | Refusal)
    descriptors: list[int] = []
    with contextlib.suppress(ConnectionError):
        connection.sendall(frame(greeting))
        while (received := socket.recv_fds(connection, READ_BYTES, 3))[0]:
            descriptors += received[1]
            for descriptor in received[1]:
                os.set_inheritable(descriptor, False)
            for message in decoder.feed(received[0]):
                if isinstance(message, Refusal):
                    raise ValueError(f"Cannot start Skate: {message.text}")
                return message, descriptors
    return None


def job_config(options: dict[str, Any]) -> JobConfig:
    namespace = options.get("namespace") or os.urandom(16).hex()
    path = [os.path.abspath(entry) for entry in sys.path]
    aliases_ray = os.environ.get("SKATE_ALIAS_RAY") == "1"
    entrypoint = " ".join(sys.orig_argv)[:1000].encode(errors="replace").decode()
    program = os.getpid(), "" if options.get("is_tool") else entrypoint
    return JobConfig(namespace, path, os.getcwd(), options.get("log_to_driver", True), aliases_ray, *program)
