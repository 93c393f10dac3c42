"""Starts a node's process. It imports little until then, so that both processes do their importing at once."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from skate._cluster.folders import TEMP_DIR_OPTIONS, make_session_dir, root_path
from skate._processes import describe_exit, die_with, python_command
from skate.exceptions import RaySystemError

if TYPE_CHECKING:
    from skate._cluster.records import Record
    from skate._wire.launch import Membership, NodeConfig

NODE_OPTIONS = (
    *("num_cpus", "num_gpus", "resources", "object_store_memory", "_memory", "memory_limit"),
    *("object_spilling_directory", "object_spilling_quota"),
)
_LOG_LINES_SHOWN = 20


class Starting(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: socket.socket
    config: NodeConfig


@contextlib.contextmanager
def starting(module: str, options: Mapping[str, Any], dies_with_caller: bool = False) -> Iterator[Starting]:
    """Run `module` with a socket and a folder for `init`'s options. An error inside the block ends it.

    `dies_with_caller` is only for a caller that has one thread.
    """
    try:
        folder, lock = make_session_dir(options.get("_temp_dir"))
    except OSError as error:
        raise RaySystemError(
            f"Cannot make a folder for logs: {error}. Choose another with {TEMP_DIR_OPTIONS}."
        ) from None
    with contextlib.ExitStack() as undo:
        connection, theirs = socket.socketpair()
        undo.enter_context(connection)
        log = os.open(f"{folder}/logs/node.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with theirs, open(log, "wb"):
            for end in (connection, theirs):
                end.settimeout(None)  # the program may have set a default
            try:
                process = subprocess.Popen(
                    python_command(module, theirs.fileno(), os.getpid(), lock),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno(), lock],
                    start_new_session=True,  # Ctrl-C is for the driver alone
                    preexec_fn=functools.partial(die_with, os.getpid()) if dies_with_caller else None,
                )
            finally:
                os.close(lock)
        undo.callback(process.wait)
        undo.callback(process.kill)
        yield Starting(process, connection, _node_config(options, folder))
        undo.pop_all()


def start_node(
    options: Mapping[str, Any], membership: Membership, dies_with_caller: bool = False
) -> tuple[subprocess.Popen[bytes], Record]:
    """Start a head, or a node that joins one, and return once it is part of the cluster."""
    from skate._cluster.records import Record
    from skate._wire.framing import Decoder, frame
    from skate._wire.launch import Refusal
    from skate._wire.messages import Failure

    with starting("skate._node.cluster.main", options, dies_with_caller) as (process, connection, config), connection:
        answers: list[Refusal | bytes] = []
        with contextlib.suppress(ConnectionError):
            connection.sendall(frame([config, membership]))
            answers = next(filter(None, Decoder[Refusal | bytes](Refusal | bytes).batches(connection.fileno())), [])
        if not answers:
            raise ended_early(config.session_dir)
        if isinstance(answers[0], Refusal):
            raise Failure(answers[0].kind, answers[0].text).as_error()
        return process, Record.loads(answers[0])


def has_started_nodes() -> bool:
    if not glob.glob(f"{glob.escape(root_path(None))}/running/*.json"):  # the usual case, which need import no more
        return False
    from skate._cluster.records import local_node

    return local_node() is not None


def ended_early(session_dir: str) -> RaySystemError:
    with open(f"{session_dir}/logs/node.log", errors="replace") as log:
        return RaySystemError(f"The node ended while it was starting.\n{log.read()}")


def tell_of_end(who: str, code: int, session_dir: str) -> None:
    log = f"{session_dir}/logs/node.log"
    print(f"{who} {describe_exit(code)}. Its log is {log}.", file=sys.stderr)
    with contextlib.suppress(OSError), open(log, errors="replace") as lines:
        sys.stderr.writelines(lines.readlines()[-_LOG_LINES_SHOWN:])


def _node_config(options: Mapping[str, Any], folder: str) -> NodeConfig:
    from skate._wire.launch import NodeConfig

    def whole(name: str) -> int | None:
        return int(options[name]) if name in options else None

    spill_dir = os.path.abspath(options.get("object_spilling_directory", folder))
    try:
        os.makedirs(spill_dir, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot spill objects to {spill_dir}: {error.strerror}. Choose another directory.") from None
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
