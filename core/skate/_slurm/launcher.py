"""Starts an agent on each host of the allocation, and ties their cluster to the life of this process.

One thread reads the agents' reports. All else is for the main thread.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from typing import IO, Any, NamedTuple, cast

import msgspec

from skate import _session
from skate._cluster import tokens
from skate._processes import describe_exit, python_command
from skate._slurm import allocation
from skate._slurm.protocol import ENDED, JOINED, MARK, SIGNALLED, Orders

_GRACE_S = 30.0

# The shell reports an agent's end even if Python never started, as srun would only once all had ended. Slurm sends
# the warning that --signal asks for to every process of a step, and it is the program's alone.
_AROUND_AGENT = f'trap "" USR1 USR2; trap : TERM INT; "$@"; echo {MARK} {ENDED} "$SLURMD_NODENAME" $?'


class Joined(NamedTuple):
    address: str
    cpus: int
    gpus: int


def start_cluster(options: dict[str, Any], interface: str | None, patience_s: float) -> None:
    """Return once every host has a node, and `skate.init()` would join them."""
    granted = allocation.current()
    names = [host.name for host in granted.hosts]
    memory = {host.name: host.memory_bytes for host in granted.hosts}
    variables = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}
    orders = Orders(tokens.new_token(), names[0], options, memory, interface, patience_s, variables)

    steps = _Steps(granted.steps(), patience_s)
    steps.tell(msgspec.json.encode(orders))
    address = steps.await_nodes(names[:1])[names[0]].address
    steps.tell(address.encode())
    nodes = steps.await_nodes(names)

    tokens.use_only(orders.token)
    os.environ.update(SKATE_ADDRESS=address, RAY_ADDRESS=address)
    cpus, gpus = sum(node.cpus for node in nodes.values()), sum(node.gpus for node in nodes.values())
    _say(f"the head is at {address}. Hosts: {len(nodes)}, CPUs: {cpus}, GPUs: {gpus}.")
    if "num_gpus" not in options and gpus < (held := sum(host.gpus for host in granted.hosts)):
        _say(f"the job holds {held} GPUs, but Slurm lets it use {gpus}. Ask for them with --gpus-per-node.")


class _Steps:
    def __init__(self, commands: list[list[str]], patience_s: float) -> None:
        self._patience_s, self._deadline = patience_s, time.monotonic() + patience_s
        self._reports: queue.Queue[list[str]] = queue.Queue()  # a SimpleQueue can outwait its timeout for ever
        self._nodes: dict[str, Joined] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._let_go)
        environment = allocation.for_srun(os.environ)
        for name in (*tokens.VARIABLES, "SKATE_ADDRESS", "RAY_ADDRESS"):
            environment.pop(name, None)  # they are some other cluster's
        reading, writing = os.pipe()
        threading.Thread(target=self._read, args=[reading], name="skate-slurm", daemon=True).start()
        with open(writing, "wb") as reports:
            for command in commands:
                self._processes.append(
                    subprocess.Popen(
                        [*command, "/bin/sh", "-c", _AROUND_AGENT, MARK, *python_command("skate._slurm.agent")],
                        env=environment,
                        stdin=subprocess.PIPE,
                        stdout=reports,
                        bufsize=0,
                        start_new_session=True,  # Ctrl-C is for the program alone
                    )
                )

    def tell(self, line: bytes) -> None:
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError):  # `await_nodes` says why
                cast(IO[bytes], process.stdin).write(line + b"\n")

    def await_nodes(self, hosts: list[str]) -> dict[str, Joined]:
        while missing := [host for host in hosts if host not in self._nodes]:
            try:
                event, host, *details = self._reports.get(timeout=0.1)
            except queue.Empty:
                self._check(missing)
                continue
            if event == ENDED:
                raise ChildProcessError(
                    f"No node could start on {host}, which gave exit code {details[0]}. Its output says why. "
                    f"Every host needs {sys.executable}, with Skate installed."
                )
            self._nodes[host] = Joined(details[0], *map(int, details[1:]))
        return self._nodes

    def _check(self, missing: list[str]) -> None:
        for process in self._processes:
            if (code := process.poll()) is not None:
                raise ChildProcessError(
                    f"srun {describe_exit(code)} before the nodes had started. Its output says why."
                )
        if time.monotonic() > self._deadline:
            raise TimeoutError(
                f"After {self._patience_s:g} s there is no node on {', '.join(missing)}. If hosts cannot reach each "
                "other, name another network with --interface. If they are only slow, raise --join-timeout."
            )

    def _read(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as lines:
            for line in lines:
                match line.split():
                    case [mark, event, _, number] if (mark, event) == (MARK, SIGNALLED):
                        os.kill(os.getpid(), int(number))
                    case [mark, event, *rest] if mark == MARK and event in (JOINED, ENDED):
                        self._reports.put([event, *rest])
                    case _:
                        sys.stderr.write(line)

    def _stop(self) -> None:
        try:
            _session.shutdown(_exiting_interpreter=True)  # its own exit handler comes later, when there is no cluster
        finally:
            processes, deadline = self._let_go(), time.monotonic() + _GRACE_S
            for process in processes:
                try:
                    process.wait(max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    process.terminate()  # it has Slurm kill the step

    def _let_go(self) -> list[subprocess.Popen[bytes]]:
        """The agents stop once no process holds their input, so a forked child must not keep it."""
        processes, self._processes = self._processes, []
        for process in processes:
            cast(IO[bytes], process.stdin).close()
        return processes


def _say(text: str) -> None:
    print(f"skate slurm: {text}", file=sys.stderr, flush=True)
