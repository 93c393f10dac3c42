"""Submits programs to a cluster over HTTP, and follows them. docs/jobs.md describes it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from skate._checks import is_text
from skate._jobs.connection import Connection
from skate._jobs.details import DriverInfo, JobDetails, JobErrorType, JobOutput, JobStatus, JobType
from skate._jobs.discovery import find_url
from skate._jobs.logs import Page
from skate._jobs.shipping import ship
from skate._jobs.submission import Submission, check_id

__all__ = [
    "DriverInfo",
    "JobDetails",
    "JobErrorType",
    "JobInfo",
    "JobOutput",
    "JobStatus",
    "JobSubmissionClient",
    "JobType",
]

JobInfo = JobDetails


class JobSubmissionClient:
    """Raises `ConnectionError` when the head is out of reach, and `RuntimeError` with the reason when it refuses."""

    def __init__(
        self,
        address: str | None = None,
        create_cluster_if_needed: bool = False,
        cookies: Mapping[str, Any] | None = None,
        metadata: dict[str, str] | None = None,
        headers: Mapping[str, Any] | None = None,
        verify: str | bool | None = True,
    ) -> None:
        if create_cluster_if_needed:
            raise ValueError("Skate does not support create_cluster_if_needed. Run `skate start --head` first.")
        if address is not None:
            is_text("address", address)
        self._metadata = dict(metadata or {})
        self._head = Connection(find_url(address), headers or {}, cookies or {}, True if verify is None else verify)
        self.get_version()

    def get_address(self) -> str:
        return self._head.url

    def get_version(self) -> str:
        """The version of the Jobs API that the head serves."""
        return str(self._head.ask("GET", "/api/version", dict[str, Any]).get("version"))

    def submit_job(
        self,
        *,
        entrypoint: str,
        job_id: str | None = None,
        runtime_env: dict[str, Any] | None = None,
        metadata: dict[str, str] | None = None,
        submission_id: str | None = None,
        entrypoint_num_cpus: float | None = None,
        entrypoint_num_gpus: float | None = None,
        entrypoint_memory: int | None = None,
        entrypoint_resources: dict[str, float] | None = None,
        entrypoint_label_selector: dict[str, str] | None = None,
    ) -> str:
        """Upload what `runtime_env` names, queue the shell command `entrypoint`, and return the job's id."""
        submission = Submission.of(**{name: value for name, value in locals().items() if name != "self"})
        submission.metadata = self._metadata | submission.metadata
        submission.runtime_env = ship(submission.runtime_env, self._head)
        return self._head.ask("POST", "/api/jobs/", dict[str, str], submission)["submission_id"]

    def get_job_info(self, job_id: str) -> JobDetails:
        return self._head.ask("GET", _path(job_id), JobDetails)

    def get_job_status(self, job_id: str) -> JobStatus:
        return self.get_job_info(job_id).status

    def list_jobs(self) -> list[JobDetails]:
        """Every submitted job that has not been deleted, oldest first."""
        return self._head.ask("GET", "/api/jobs/", list[JobDetails])

    def stop_job(self, job_id: str) -> bool:
        """Ask a job to end, and return whether it had yet to. Its status changes once its processes have gone."""
        return self._head.ask("POST", f"{_path(job_id)}/stop", dict[str, bool])["stopped"]

    def delete_job(self, job_id: str) -> bool:
        """Remove a job that has ended: its record, its log and the files that `get_job_outputs` lists."""
        return self._head.ask("DELETE", _path(job_id), dict[str, bool])["deleted"]

    def get_job_outputs(self, job_id: str) -> list[JobOutput]:
        """The folders with what the job's command, tasks and actors wrote in their copies of its `working_dir`.

        They stay until the job is deleted, however it ended. Only machines that are in the cluster are asked.
        """
        return self._head.ask("GET", f"{_path(job_id)}/outputs", list[JobOutput])

    def get_job_logs(self, job_id: str) -> str:
        return self._head.ask("GET", f"{_path(job_id)}/logs", dict[str, str])["logs"]

    async def tail_job_logs(self, job_id: str) -> AsyncIterator[str]:
        """Yield the log from its beginning, piece by piece, until the job has ended."""
        pieces = self._follow(job_id)
        while (text := await asyncio.to_thread(next, pieces, None)) is not None:
            if text:
                yield text

    def _follow(self, job_id: str) -> Iterator[str]:
        """A piece is empty when a second has passed in silence, so that no thread waits long."""
        page = Page("", 0, False)
        while not page.is_last:
            page = self._head.ask("GET", f"{_path(job_id)}/logs/{page.offset}", Page)
            yield page.text


def _path(job_id: str) -> str:
    check_id("job_id", job_id)
    return f"/api/jobs/{quote(job_id, safe='')}"
