"""Keeps the jobs of one head: their records, their queue and their runners. Only the event loop may touch it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from dataclasses import dataclass

import msgspec

from skate._cluster.records import Record
from skate._jobs import outputs
from skate._jobs.details import JobDetails, JobOutput, JobStatus
from skate._jobs.history import History
from skate._jobs.logs import Log
from skate._jobs.runner import HEAD_STOPPED, Connected, Ended, Event, Order, Started
from skate._jobs.storage import database_path, log_path
from skate._jobs.submission import Submission, map_packages, new_id
from skate._jobs.uploads import Uploads
from skate._processes import describe_exit, python_command
from skate._wire.launch import package_folder

_EVENT_BYTES = 16 * 1024 * 1024
_STOPPED = Ended(JobStatus.STOPPED, "The job was stopped on request.")


@dataclass
class _Job:
    """One that has not ended."""

    number: int
    details: JobDetails
    submission: Submission
    runner: asyncio.subprocess.Process | None = None
    verdict: Ended | None = None
    """Why it was told to end, which stands whatever its command then returns."""


class JobManager:
    def __init__(self, head: Record, folder: str, max_jobs: int) -> None:
        """`folder` is one that `storage.claim` has given."""
        self._head, self._folder, self._max_jobs = head, folder, max_jobs
        self.history = History(database_path(folder))
        self._scratch = package_folder(head.session_dir, "submitted")  # the node clears it as it ends
        os.makedirs(self._scratch, 0o700, exist_ok=True)
        self.uploads = Uploads(f"{self._scratch}/uploads")
        self._queued: dict[int, _Job] = {}
        self._admitted: dict[int, _Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closing = False
        for details in self.history.all():
            if not details.status.is_terminal():
                self._record_end(details, HEAD_STOPPED)

    def submit(self, submission: Submission) -> str:
        if self._is_closing:
            raise ValueError("The head is stopping, and takes no more jobs.")
        id = submission.submission_id = submission.submission_id or new_id()
        archives = map_packages(submission.runtime_env, self.uploads.path)
        details = JobDetails(
            id,
            submission.entrypoint,
            JobStatus.PENDING,
            message=f"The job is waiting for its turn: this head runs {self._max_jobs} at once.",
            start_time=_now_ms(),
            metadata=submission.metadata,
            runtime_env=submission.runtime_env,
        )
        job = _Job(self.history.add(details), details, submission)
        try:
            submission.runtime_env = self._keep(archives, job.number)
        except OSError:
            self.history.remove(job.number)
            raise
        self._queued[job.number] = job
        self._admit()
        return id

    def stop(self, id: str) -> bool:
        """Return whether the job had yet to end."""
        return self._end(self.history.find(id)[0], _STOPPED)

    async def outputs(self, id: str) -> list[JobOutput]:
        return await asyncio.to_thread(outputs.find, self._head.session_dir, self.history.find(id)[1])

    async def delete(self, id: str) -> None:
        number, details = self.history.find(id)
        if not details.status.is_terminal():
            raise ValueError(f"The job {id!r} is {details.status}. Stop it before you delete it.")
        await asyncio.to_thread(outputs.delete, self._head.session_dir, details)  # first, so that it can be repeated
        self.history.remove(number)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._log_path(number))

    def log(self, id: str) -> Log:
        number, _ = self.history.find(id)
        return Log(self._log_path(number), lambda: number not in self._queued and number not in self._admitted)

    async def close(self) -> None:
        self._is_closing = True
        for number in [*self._queued, *self._admitted]:
            self._end(number, HEAD_STOPPED)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _keep(self, archives: dict[str, object], number: int) -> dict[str, object]:
        """Give the job links of its own, so that a later upload under the same name cannot change what it runs."""
        os.makedirs(folder := self._code_path(number), 0o700)

        def link(key: str, path: str) -> str:
            os.link(path, own := f"{folder}/{len(os.listdir(folder))}.zip")
            return own

        return map_packages(archives, link)

    def _end(self, number: int, verdict: Ended) -> bool:
        if job := self._queued.pop(number, None):
            self._finish(job, verdict)
        elif (job := self._admitted.get(number)) and job.verdict is None:
            job.verdict = verdict
            if job.runner is not None:
                with contextlib.suppress(ProcessLookupError):
                    job.runner.terminate()
        return job is not None

    def _admit(self) -> None:
        while self._queued and len(self._admitted) < self._max_jobs:
            job = self._queued.pop(next(iter(self._queued)))
            self._admitted[job.number] = job
            job.details.message = "The job is waiting for its runtime_env, or for the resources of its entrypoint."
            self._tasks.add(task := asyncio.create_task(self._run(job)))
            task.add_done_callback(self._tasks.discard)
            self.history.update(job.details)

    async def _run(self, job: _Job) -> None:
        ended = Ended(JobStatus.FAILED, f"The head could not follow the job. See {self._head.session_dir}/logs.")
        try:
            ended = await self._follow_runner(job)
        except OSError as error:
            ended.message = f"The head could not start the job: {error}"
        finally:
            if job.runner is not None and job.runner.returncode is None:
                job.runner.kill()
            if job.verdict is not None:
                ended = msgspec.structs.replace(job.verdict, exit_code=ended.exit_code)
            del self._admitted[job.number]
            self._admit()
            self._finish(job, ended)

    async def _follow_runner(self, job: _Job) -> Ended:
        with open(self._log_path(job.number), "ab") as log:
            runner = job.runner = await asyncio.create_subprocess_exec(
                *python_command("skate._jobs.runner", os.getpid()),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                limit=_EVENT_BYTES,
            )
        assert runner.stdin is not None and runner.stdout is not None
        if job.verdict is not None:
            return job.verdict
        name = outputs.folder_name(job.details.submission_id, job.details.start_time)
        runner.stdin.write(msgspec.json.encode(Order(self._head, job.submission, name)))
        runner.stdin.close()
        details, ended = job.details, None
        async for line in runner.stdout:
            match event := msgspec.json.decode(line, type=Event):
                case Started(node):
                    details.status, details.message = JobStatus.RUNNING, "The job is running."
                    details.driver_node_id = node
                case Connected(driver):
                    details.job_id, details.driver_info = driver.id, driver
                case Ended():
                    ended = event
                    continue
            self.history.update(details)
        how = describe_exit(await runner.wait())
        return ended or Ended(JobStatus.FAILED, f"The process that watched over the job {how}.")

    def _finish(self, job: _Job, ended: Ended) -> None:
        shutil.rmtree(self._code_path(job.number), ignore_errors=True)
        self._record_end(job.details, ended)

    def _record_end(self, details: JobDetails, ended: Ended) -> None:
        details.status, details.message, details.error_type = ended.status, ended.message, ended.error_type
        details.driver_exit_code, details.end_time = ended.exit_code, _now_ms()
        self.history.update(details)

    def _log_path(self, number: int) -> str:
        return log_path(self._folder, number)

    def _code_path(self, number: int) -> str:
        return f"{self._scratch}/code/{number}"


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
