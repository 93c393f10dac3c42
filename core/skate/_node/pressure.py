"""Chooses whom to stop when memory runs short."""

from __future__ import annotations

from skate._node.clients import Worker
from skate._node.scheduler import Scheduler
from skate._wire.messages import Failure

_NAMED = 5


def relieve(scheduler: Scheduler, usage: dict[Worker, int], shortage: str) -> Worker | None:
    """Stop one of the workers that use enough to matter: an idle one, else the newest that can be retried."""
    if not usage:
        return None
    largest = max(usage.values())

    def expendability(worker: Worker) -> tuple[int, int]:
        if (lease := scheduler.leases.get(worker)) is None:
            return 2, usage[worker]
        task = worker.running()
        if not lease.name and task is not None and task.may_retry():
            return 1, lease.turn
        return 0, usage[worker]

    def describe(worker: Worker) -> str:
        lease, task = scheduler.leases.get(worker), worker.running()
        who = f"actor {lease.name}" if lease and lease.name else f"{task.work.name}()" if task else "an idle worker"
        return f"{who} (pid {worker.pid}, {usage[worker] / 2**20:,.0f} MiB)"

    victim = max((worker for worker, used in usage.items() if used >= largest / 4), key=expendability)
    users = ", ".join(map(describe, sorted(usage, key=usage.__getitem__, reverse=True)[:_NAMED]))
    text = (
        f"Stopped {describe(victim)} because memory ran short: {shortage}. The largest users: {users}. "
        "Make it use less, or give it memory=... or more num_cpus so that fewer run at once."
    )
    victim.job.warn(text)
    victim.host.stop(victim, Failure("OutOfMemoryError", text))
    return victim
