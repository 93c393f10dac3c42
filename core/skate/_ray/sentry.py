"""`actor_death`. Ray has no ref for that, so a small actor stands in, whose calls return when their actor has died."""

from __future__ import annotations

import asyncio

import ray

from skate.actor import ActorClass

_POLL_S = 0.1
_GAP_S = 0.002
"""Between any two questions, so that many watched actors cost the cluster's head little."""


class SkateSentry:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def watch(self, actor_id: str) -> str:
        while True:
            async with self._turn:
                record = ray._private.state.actors(actor_id)
                await asyncio.sleep(_GAP_S)
            if record.get("State") == "DEAD":
                cause = record["DeathCause"]
                context = getattr(cause, cause.WhichOneof("context") or "", None)
                text = getattr(context, "error_message", None) or getattr(context, "formatted_exception_string", None)
                return f"The actor {record['ActorClassName']} died: {text or context}"
            await asyncio.sleep(_POLL_S)


Sentry = ActorClass(
    SkateSentry,
    {
        "scheduling_strategy": "DEFAULT",
        "num_cpus": 0,
        "max_concurrency": 10**6,
        "max_restarts": -1,
        "max_task_retries": -1,
    },
)
