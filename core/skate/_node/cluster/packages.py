"""Gets `working_dir` and `py_modules` to the nodes that need them, by way of the head, once for each content."""

from __future__ import annotations

import os
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from skate._cluster import copies
from skate._cluster.folders import OUTPUTS_VARIABLE
from skate._node.clients import Job
from skate._node.cluster.jobs import Jobs
from skate._node.cluster.peers import Peer, Peers
from skate._node.cluster.transfers import Transfer, Transfers
from skate._node.loop import Loop
from skate._wire import limits
from skate._wire.launch import package_folder
from skate._wire.messages import Env, Failure
from skate._wire.peers import KeepPackage, MeasurePackage

Then = Callable[[Failure | None], object]


class Packages:
    def __init__(self, session_dir: str, loop: Loop, peers: Peers, jobs: Jobs, transfers: Transfers) -> None:
        self._session_dir, self._loop, self._peers, self._jobs = session_dir, loop, peers, jobs
        self._transfers = transfers
        self._folder = package_folder(session_dir, "archives")
        self._sizes: OrderedDict[str, int] = OrderedDict()
        """The archives that are here, the least recently used first."""
        self.used_by: dict[str, set[str]] = {}
        self._under_way: dict[Hashable, list[Then]] = {}
        self._disk = ThreadPoolExecutor(1, "skate-packages")
        self._clearing = ThreadPoolExecutor(thread_name_prefix="skate-clearing")
        """Moving one job's files can take long, and must not keep another from starting or ending."""

    def archive(self, package: str) -> str:
        return f"{self._folder}/{package}.zip"

    def _use(self, job: str, package: str) -> None:
        self.used_by.setdefault(job, set()).add(package)
        if package in self._sizes:
            self._sizes.move_to_end(package)

    # From the node where it was staged to the head

    def share(self, job: Job, package: str, then: Then) -> None:
        def offer(failure: Failure | None) -> None:
            if failure is not None:
                then(failure)
                return
            self._jobs.introduce(self._peers.head, job)
            self._peers.ask_head(KeepPackage(package, self._sizes[package], job.id), then)

        self._use(job.id, package)
        pack = partial(_pack, package_folder(self._session_dir, job.id, package), self.archive(package))
        self._obtain(package, partial(self._on_disk, pack), offer)

    def keep(self, peer: Peer, request: KeepPackage, answer: Then) -> None:
        if not self._jobs.get(request.job).is_over:
            self._use(request.job, request.package)
        self._obtain(request.package, partial(self._download, peer, request.package, request.size), answer)

    def measure(self, peer: Peer, request: MeasurePackage, answer: Callable[[Any], object]) -> None:
        answer(self._sizes.get(request.package) or _problem("the head does not have it"))

    # From the head to a job's folder

    def install(self, job: Job, env: Env, then: Then) -> None:
        folders = {package: package_folder(self._session_dir, job.id, package) for package in env.packages()}
        missing = next((package for package, folder in folders.items() if not os.path.isdir(folder)), None)
        if missing is None:
            then(None)
            return

        def from_head(done: Then) -> None:
            def download(size: int | Failure) -> None:
                done(size) if isinstance(size, Failure) else self._download(self._peers.head, missing, size, done)

            self._peers.ask_head(MeasurePackage(missing), download)

        def unpack(done: Then) -> None:
            outputs = dict(env.env_vars).get(OUTPUTS_VARIABLE)
            work = partial(_unpack, self.archive(missing), folders[missing], outputs)
            self._obtain(missing, from_head, lambda failure: done(failure) if failure else self._on_disk(work, done))

        self._use(job.id, missing)
        self._once(folders[missing], unpack, lambda bad: then(bad) if bad else self.install(job, env, then))

    def clear(self, job: Job, then: Callable[[], object]) -> None:
        """The job's workers have gone. Call `then` once the job has been told where the files that they wrote are."""

        def report(future: Future[list[Path]]) -> None:
            if (error := future.exception()) is not None:
                job.warn(f"What workers wrote in their copy of working_dir is still in {folder}: {error}")
            for kept in [] if error else future.result():
                job.warn(copies.announce(kept))
            then()

        self.used_by.pop(job.id, None)
        if os.path.isdir(folder := package_folder(self._session_dir, job.id)):
            released = self._clearing.submit(copies.release, folder)
            released.add_done_callback(lambda future: self._loop.call_soon(partial(report, future)))
        else:
            then()
        in_use = set[str]().union(*self.used_by.values())
        for package in [package for package in self._sizes if package not in in_use]:
            if sum(self._sizes.values()) > limits.CACHED_PACKAGE_BYTES:
                del self._sizes[package]
                os.unlink(self.archive(package))

    def _obtain(self, package: str, make: Callable[[Then], None], then: Then) -> None:
        def note(failure: Failure | None) -> None:
            if failure is None:
                self._sizes[package] = os.path.getsize(self.archive(package))
            then(failure)

        if package in self._sizes:
            then(None)
        else:
            self._once(package, make, note)

    def _once(self, key: Hashable, begin: Callable[[Then], None], then: Then) -> None:
        def done(failure: Failure | None) -> None:
            for waiting in self._under_way.pop(key):
                waiting(failure)

        self._under_way.setdefault(key, []).append(then)
        if len(self._under_way[key]) == 1:
            begin(done)

    def _download(self, peer: Peer, package: str, size: int, done: Then) -> None:
        def finish(failure: Failure | None) -> None:
            os.close(descriptor)
            if transfer.received < size:
                os.unlink(self.archive(package))
                failure = _problem(failure.text if failure else "the node that had it died")
            done(failure)

        try:
            _make_folders(self._folder)
            descriptor = os.open(self.archive(package), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError as error:
            done(_problem(error))
            return
        transfer = Transfer(peer, package, size, descriptor, 0, finish)
        self._transfers.begin(transfer)

    def _on_disk(self, work: Callable[[], None], done: Then) -> None:
        def report(future: Future[None]) -> None:
            error = future.exception()
            self._loop.call_soon(partial(done, None if error is None else _problem(error)))

        self._disk.submit(work).add_done_callback(report)


def _problem(cause: object) -> Failure:
    return Failure("RuntimeEnvSetupError", f"Cannot copy working_dir or py_modules between nodes: {cause}")


def _make_folders(folder: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)


def _pack(folder: str, archive: str) -> None:
    _make_folders(os.path.dirname(archive))
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
        for path in sorted(Path(folder).rglob("*")):
            packed.write(path, path.relative_to(folder))


def _unpack(archive: str, folder: str, outputs: str | None) -> None:
    with copies.drafting(os.path.dirname(folder), outputs) as draft, zipfile.ZipFile(archive) as packed:
        for member in packed.infolist():
            os.chmod(packed.extract(member, draft), member.external_attr >> 16 & 0o100 | 0o600)
        copies.install(draft, Path(folder), outputs)
