"""Adapts `Executor` to joblib's backend interface. Only `register_ray` imports it, since it needs joblib."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from skate._options import check_options
from skate.util._executor import Executor
from skate.util._standard import cluster_cpus


class SkateBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """`ray_remote_args` are the options of its tasks."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, ray_remote_args: dict[str, Any] | None = None) -> None:
        super().__init__(nesting_level=nesting_level)
        self._options = ray_remote_args or {}
        check_options("task", self._options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0. Use -1 for all of the cluster's CPUs.")
        n_jobs = n_jobs or self.default_n_jobs
        return n_jobs if n_jobs > 0 else max(1, cluster_cpus() + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **for_other_backends: Any) -> int:
        self.parallel = parallel
        self._n_jobs = self.effective_n_jobs(n_jobs)
        self._executor = Executor(self._n_jobs, **self._options)
        self._aborted = threading.Event()
        return self._n_jobs

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        future, aborted = self._executor.submit(func), self._aborted
        if callback is not None:
            # As its next run starts, joblib would take an aborted call's late error for that run's.
            future.add_done_callback(lambda done: aborted.is_set() or callback(done))
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._aborted.set()
        self._executor._abort()
        if ensure_ready:
            self.configure(self._n_jobs, self.parallel)
