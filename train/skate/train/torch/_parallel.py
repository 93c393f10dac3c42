"""Wraps a model so that the ranks train it together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import parallel

from skate.train._rank import rank_session
from skate.train.torch import _averaging, _weights
from skate.train.torch._backend import TorchBackend


class DistributedDataParallel(parallel.DistributedDataParallel):  # type: ignore[misc]
    """torch's own, which also counts its steps and may average in shared memory."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _count_step(self)
        return super().forward(*args, **kwargs)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """DDP takes only one hook, so a user's own goes behind ours."""
        averager = _averaging.averager_of(self)
        if averager is None or averager.successor is not None:
            super().register_comm_hook(state, hook)
        else:
            self._check_comm_hook(hook)
            averager.successor = hook, state


def replicate(model: Any, device: Any, options: dict[str, Any]) -> Any:
    if device.type == "cuda" and {parameter.device for parameter in model.parameters()} == {device}:
        options = {"device_ids": [device], "output_device": device} | options
    model = DistributedDataParallel(model, **options)
    _weights.note_prepared(model)
    speed_up(model)
    return model


def speed_up(model: Any) -> None:
    """Make a DDP model average in shared memory, where that applies. Every rank must call this."""
    session = rank_session()
    if session is None or not isinstance(backend := session.backend, TorchBackend):
        return
    if backend.config.shared_memory and session.seat.is_on_one_node and _averaging.applies_to(model):
        _averaging.attach(model, backend)


def shard(model: Any, device: Any, options: dict[str, Any]) -> Any:
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, **{"device_id": device} | options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _count_step(model: Any) -> None:
    """Under `join` the ranks may take different numbers of steps."""
    trains = model.training and torch.is_grad_enabled() and model.require_backward_grad_sync
    may_be_uneven = getattr(getattr(model, "_join_config", None), "enable", True)
    if trains and not may_be_uneven and model.process_group is dist.group.WORLD:
        session = rank_session()
        if session is not None and isinstance(session.backend, TorchBackend):
            session.backend.steps += 1
