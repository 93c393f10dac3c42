"""Finds and deletes the files that a job wrote in its working folders, on every node."""

from __future__ import annotations

import contextlib
import re
import zlib

from skate._jobs.details import JobDetails, JobOutput
from skate._observe.observer import Observer


def folder_name(id: str, start_ms: int | None) -> str:
    """The time tells apart jobs of one id, on other heads that share a home folder or after a deletion."""
    plain = re.sub(r"[^\w-]+", "_", id, flags=re.ASCII)[:60]
    if plain != id:
        plain += f"-{zlib.crc32(id.encode()):08x}"
    return f"{plain}-{start_ms}"


def find(session_dir: str, job: JobDetails) -> list[JobOutput]:
    """A folder that several nodes see is given once."""
    with contextlib.closing(Observer(session_dir)) as observer:
        reports = observer.reports("outputs", name=folder_name(job.submission_id, job.start_time))
        hosts = {node.id: node.hostname for node in observer.nodes()}
    found = {path: hosts[node] for node in reversed(hosts) if node in reports for path in reports[node]["folders"]}
    return [JobOutput(host, path) for path, host in sorted(found.items())]


def delete(session_dir: str, job: JobDetails) -> None:
    """A folder in which a detached actor still runs is left to that actor."""
    name = folder_name(job.submission_id, job.start_time)
    with contextlib.closing(Observer(session_dir)) as observer:
        in_use = [folder for report in observer.reports("outputs", name=name).values() for folder in report["in_use"]]
        observer.reports("delete_outputs", name=name, spared=in_use)
