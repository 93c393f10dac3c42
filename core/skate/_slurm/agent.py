"""The task that srun runs on each host. It keeps a node running there until its input ends."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any, NoReturn

import msgspec

from skate._cluster import addresses
from skate._cluster.launch import start_node, tell_of_end
from skate._node import machine
from skate._processes import adopt_orphans, kill_strays, wait_for_exit
from skate._slurm.protocol import JOINED, MARK, SIGNALLED, Orders
from skate._wire.launch import Membership
from skate.exceptions import RayError

_GRACE_S = 15.0
_RESTART_DELAY_S = 2.0
# Libraries such as Lightning would take each worker for one rank of a program that srun started.
_OF_A_RANK = re.compile(r"SLURM_(NTASKS|NPROCS|PROCID|LOCALID|NODEID|GTIDS|TASK_PID)$")
_OF_A_HOST = re.compile(r"SLURM_(\w+_ON_NODE|JOB_GPUS|STEP\w+|CPU_BIND\w*)$")


def main() -> None:
    adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _leave)
    host = os.environ["SLURMD_NODENAME"]
    try:
        _Agent(host, msgspec.json.decode(_read_line(), type=Orders)).run()
    except (RayError, OSError, ValueError) as error:
        sys.exit(f"skate slurm: on {host}: {error}")
    finally:
        kill_strays()


class _Agent:
    def __init__(self, host: str, orders: Orders) -> None:
        self._host, self._orders = host, orders
        self._options = _granted(orders.memory_bytes[host], orders.options) | orders.options

    def run(self) -> None:
        orders = self._orders
        _prepare_environment(orders.variables)
        head = None if orders.head == self._host else addresses.parse_address(_read_line().decode().strip())
        threading.Thread(target=_leave_when_input_ends, daemon=True).start()
        ip = _choose_address(orders.interface, head)
        membership = Membership(orders.token, head, (ip, 0), orders.patience_s, os.getpid())
        while self._run_node(self._options | {"_node_ip_address": ip}, membership) and head is not None:
            print(f"skate slurm: starting another node on {self._host}.", file=sys.stderr)

    def _run_node(self, options: dict[str, Any], membership: Membership) -> bool:
        """Return whether it failed."""
        process, node = start_node(options, membership)
        try:
            if membership.head is None:  # not sooner, since the node must inherit that they are ignored
                for number in (signal.SIGUSR1, signal.SIGUSR2):
                    signal.signal(number, lambda number, _: self._report(SIGNALLED, number))
            self._report(JOINED, node.address, int(options["num_cpus"]), int(options["num_gpus"]))
            code = wait_for_exit(process)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
        kill_strays()
        if code:
            time.sleep(_RESTART_DELAY_S)  # if the head has gone because the program is over, this is interrupted
            tell_of_end(f"skate slurm: the node on {self._host}", code, node.session_dir)
        return bool(code)

    def _report(self, event: str, *details: object) -> None:
        os.write(1, " ".join(map(str, [MARK, event, self._host, *details, "\n"])).encode())


def _granted(memory_bytes: int, chosen: dict[str, Any]) -> dict[str, Any]:
    """The node's options. It could not detect them where Slurm confines nothing, and would take the whole host."""
    options = {
        "num_cpus": int(os.environ["SLURM_CPUS_ON_NODE"]),
        "num_gpus": int(os.environ.get("SLURM_GPUS_ON_NODE", 0)),
    }
    if 0 < memory_bytes < machine.memory_limit()[0]:
        store = int(chosen.get("object_store_memory", memory_bytes * machine.STORE_SHARE))
        if store > memory_bytes:
            raise ValueError(
                f"--object-store-memory is {store:,} bytes, but the job has only {memory_bytes:,} here. "
                "Lower it, or raise Slurm's --mem. Objects that do not fit go to disk."
            )
        options |= {"object_store_memory": store, "_memory": memory_bytes - store}
    return options


def _prepare_environment(of_the_job: dict[str, str]) -> None:
    """Workers inherit it."""
    for name, value in of_the_job.items():
        if not _OF_A_HOST.match(name):
            os.environ.setdefault(name, value)
    for name in list(filter(_OF_A_RANK.match, os.environ)):
        del os.environ[name]


def _choose_address(interface: str | None, head: tuple[str, int] | None) -> str:
    if interface is not None:
        return addresses.interface_address(interface)
    if head is not None:
        return addresses.own_address(head[0])
    # A host's name leads to the cluster's inner network, where its default route may not.
    with contextlib.suppress(ConnectionError, ValueError):
        if not addresses.is_loopback(named := addresses.local_address(socket.gethostname())):
            return named
    return addresses.machine_address()


def _read_line() -> bytes:
    return sys.stdin.buffer.readline() or sys.exit()


def _leave_when_input_ends() -> None:
    while os.read(0, 1024):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _leave(*_: object) -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # Slurm's signal and the end of the input come together
    sys.exit()
