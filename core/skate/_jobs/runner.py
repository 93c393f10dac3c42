"""The driver that sees one job through. It relays the job's output, and takes SIGTERM or SIGINT as "stop the job"."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import msgspec

import skate
from skate._cluster import copies
from skate._cluster.folders import OUTPUTS_VARIABLE
from skate._cluster.records import Record
from skate._jobs import archives
from skate._jobs.details import DriverInfo, JobErrorType, JobStatus
from skate._jobs.inheritance import CONFIG_VARIABLE
from skate._jobs.submission import Submission
from skate._jobs.supervisor import Supervisor
from skate._processes import describe_exit, die_with
from skate.exceptions import NodeDiedError, RayError, RuntimeEnvSetupError
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SET_FOR_WORKERS = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")


class Order(msgspec.Struct):
    head: Record
    submission: Submission
    """Its `runtime_env` has the paths of archives in place of uploads."""
    outputs: str
    """The name of the job's folder on each node."""


class Started(msgspec.Struct, tag=True):
    node: str


class Connected(msgspec.Struct, tag=True):
    driver: DriverInfo


class Ended(msgspec.Struct, tag=True):
    status: JobStatus
    message: str
    error_type: JobErrorType | None = None
    exit_code: int | None = None


Event: TypeAlias = Started | Connected | Ended

HEAD_STOPPED = Ended(
    JobStatus.FAILED,
    "The head stopped before the job had finished. Submit it again.",
    JobErrorType.JOB_SUPERVISOR_ACTOR_DIED,
)


def main() -> None:
    """The order comes on standard input, events leave on standard output, and standard error is the job's log."""
    die_with(int(sys.argv[1]))
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=Order)
    runtime_env = order.submission.runtime_env
    with open(os.dup(1), "wb", buffering=0) as events:
        os.dup2(2, 1)

        def tell(event: Event) -> None:
            events.write(msgspec.json.encode(event) + b"\n")

        try:
            if archive := runtime_env.get("working_dir"):
                runtime_env["working_dir"] = archive.removesuffix(".zip")
                archives.unpack(archive, runtime_env["working_dir"])
                copies.mark_shipped(Path(runtime_env["working_dir"]))
        except OSError as error:
            tell(_unprepared(error))
        else:
            tell(run(order, sys.stderr.buffer, tell))


def run(order: Order, log: BinaryIO, tell: Callable[[Event], object]) -> Ended:
    """Join the cluster, run a job whose `runtime_env` has local paths, and leave again."""
    head, submission = order.head, order.submission
    os.environ.pop(CONFIG_VARIABLE, None)
    os.environ[OUTPUTS_VARIABLE] = f"{order.outputs}/command"
    skate.alias_ray()  # the supervisor passes this on to the command
    runtime_env = {key: value for key, value in submission.runtime_env.items() if key != "worker_process_setup_hook"}
    try:
        sys.orig_argv = []  # so that it is not listed as a job of its own
        with skate.init(head.address, runtime_env=runtime_env, log_to_driver=False):
            return _supervise(order, log, tell)
    except BrokenPipeError:  # whoever read the output has gone
        raise
    except (NodeDiedError, ConnectionError):
        return HEAD_STOPPED
    except (RuntimeEnvSetupError, ValueError) as error:
        return _unprepared(error)
    except RayError as error:
        return Ended(JobStatus.FAILED, f"The job was cut short. {error}", JobErrorType.JOB_SUPERVISOR_ACTOR_DIED)


def _supervise(order: Order, log: BinaryIO, tell: Callable[[Event], object]) -> Ended:
    head, submission = order.head, order.submission
    variables: dict[str, str | None] = {OUTPUTS_VARIABLE: f"{order.outputs}/tasks"}
    if not (options := submission.needs()):
        # Such a job is like any program that is run on the head, with all of its cores and GPUs in view.
        options = {"scheduling_strategy": NodeAffinitySchedulingStrategy(head.node, soft=False)}
        given = submission.runtime_env.get("env_vars", {})
        variables |= {name: os.environ.get(name) for name in _SET_FOR_WORKERS if name not in given}
    own = {"num_cpus": 0, "max_concurrency": 2, "enable_task_events": False}
    supervisor: Any = skate.remote(Supervisor, **own | options).remote()
    inherited = {key: value for key, value in submission.runtime_env.items() if key != "py_modules"}
    metadata = {"job_submission_id": submission.submission_id, "job_name": submission.submission_id}
    start = supervisor.start.remote(submission.entrypoint, inherited, metadata | submission.metadata, variables)
    try:
        node = skate.get(start)
    except OSError as error:
        reason = getattr(error, "cause", error)
        return Ended(
            JobStatus.FAILED, f"The command could not start: {reason}", JobErrorType.JOB_ENTRYPOINT_COMMAND_START_ERROR
        )
    for number in (signal.SIGTERM, signal.SIGINT):  # the handler may interrupt a call to Skate, so it makes none
        signal.signal(number, lambda *_: threading.Thread(target=supervisor.stop.remote, daemon=True).start())
    tell(Started(node))
    while news := skate.get(supervisor.read.remote()):
        if isinstance(news, DriverInfo):
            tell(Connected(news))
        else:
            log.write(news)
            log.flush()
    code, was_stopped = skate.get(supervisor.wait.remote())
    if was_stopped:
        return Ended(JobStatus.STOPPED, "The job was stopped by a signal.", None, code)
    if code:
        return Ended(
            JobStatus.FAILED, f"The command {describe_exit(code)}.", JobErrorType.JOB_ENTRYPOINT_COMMAND_ERROR, code
        )
    return Ended(JobStatus.SUCCEEDED, "The job succeeded.", None, code)


def _unprepared(error: Exception) -> Ended:
    return Ended(
        JobStatus.FAILED, f"The runtime_env could not be prepared: {error}", JobErrorType.RUNTIME_ENV_SETUP_FAILURE
    )
