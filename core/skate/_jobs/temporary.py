"""Runs one job on a cluster that lasts only as long. It needs no HTTP, and so no extra."""

from __future__ import annotations

import os
import socket
import sys
import time

import skate
from skate._cluster import copies
from skate._cluster.launch import start_node
from skate._cluster.tokens import new_token
from skate._jobs import runner
from skate._jobs.details import JobOutput
from skate._jobs.outputs import folder_name
from skate._jobs.shipping import list_requirements
from skate._jobs.submission import Submission
from skate._options import Options
from skate._wire.launch import Membership


def run_alone(submission: Submission) -> tuple[runner.Ended, list[JobOutput]]:
    """Return how it ended, and where the files that it wrote are. Its output goes to this process's own."""
    submission.runtime_env = list_requirements(submission.runtime_env)
    name = folder_name(submission.submission_id or "", time.time_ns() // 1_000_000)
    os.environ["SKATE_AUTH_TOKEN"] = token = new_token()  # for a driver that cannot find the head by its record
    process, head = start_node({}, Membership(token, None, ("127.0.0.1", 0), 0, os.getpid()))
    try:
        if needs := submission.needs():
            _check_fit(head.address, Options.of({"num_cpus": 0} | needs).demand(for_actor=True))
        ended = runner.run(runner.Order(head, submission, name), sys.stdout.buffer, lambda event: None)
    finally:
        process.terminate()
        process.wait()
    if not (folders := copies.of_job(name)):
        copies.delete_job(name, [])
    return ended, [JobOutput(socket.gethostname(), str(folder)) for folder in folders]


def _check_fit(address: str, demand: dict[str, float]) -> None:
    """No other node will ever join, so waiting for one would be for ever."""
    with skate.init(address):
        total = skate.cluster_resources()
    for name, amount in demand.items():
        if amount > total.get(name, 0):
            raise ValueError(
                f"The entrypoint asks for {amount:g} {name}, and this machine has {total.get(name, 0):g}. "
                "Ask for less, or submit to a cluster that has it."
            )
