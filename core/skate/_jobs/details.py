"""What is known about a job. `skate.job_submission` makes these public."""

from __future__ import annotations

import builtins
import enum
from dataclasses import asdict, dataclass, field
from typing import Any


class _Word(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


class JobStatus(_Word):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    def is_terminal(self) -> bool:
        """Whether the job has ended, so that its status will not change again."""
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


class JobType(_Word):
    SUBMISSION = "SUBMISSION"
    DRIVER = "DRIVER"


class JobErrorType(_Word):
    RUNTIME_ENV_SETUP_FAILURE = "RUNTIME_ENV_SETUP_FAILURE"
    JOB_SUPERVISOR_ACTOR_DIED = "JOB_SUPERVISOR_ACTOR_DIED"
    JOB_ENTRYPOINT_COMMAND_START_ERROR = "JOB_ENTRYPOINT_COMMAND_START_ERROR"
    JOB_ENTRYPOINT_COMMAND_ERROR = "JOB_ENTRYPOINT_COMMAND_ERROR"


@dataclass
class DriverInfo:
    """The latest of a job's processes to call `init`."""

    id: str
    node_ip_address: str
    pid: str


@dataclass
class JobOutput:
    """A folder with files that a job's command, tasks or actors wrote. It stays until the job is deleted."""

    host: str
    """The name of the machine that has it."""
    path: str


@dataclass
class JobDetails:
    """A job's record. Times are milliseconds since the epoch."""

    submission_id: str
    entrypoint: str
    status: JobStatus
    type: JobType = JobType.SUBMISSION
    message: str | None = None
    error_type: JobErrorType | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: builtins.dict[str, str] = field(default_factory=builtins.dict)
    runtime_env: builtins.dict[str, Any] = field(default_factory=builtins.dict)
    job_id: str | None = None
    driver_info: DriverInfo | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None

    def dict(self) -> builtins.dict[str, Any]:
        return asdict(self)

    model_dump = dict
