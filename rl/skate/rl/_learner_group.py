"""Learners in processes of their own: the ranks of a `TorchTrainer`, which average their gradients.

Every update takes the state from the driver's learner and brings it back. So that one is always current for
checkpoints and runners, and when a rank dies, new ones repeat the update and nothing is lost.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import statistics
import tempfile
import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import skate
from skate import train
from skate._common.scratch import scratch_dir
from skate.exceptions import RayActorError, RayError, RayTaskError
from skate.rl._learner import Learner, Update
from skate.rl._placement import device_for, learner_bundle
from skate.rl._runner import Batch
from skate.rl.core.rl_module.rl_module import make_module
from skate.train.torch import TorchConfig, TorchTrainer, get_device, prepare_model

if TYPE_CHECKING:
    from skate.rl.algorithms.algorithm_config import AlgorithmConfig

logger = logging.getLogger("skate.rl")

_RESTARTS_IN_A_ROW = 3
_CLOSING_S = 10.0


class LearnerGroup:
    def __init__(self, config: AlgorithmConfig, learner: Learner) -> None:
        self._config, self._learner = config, learner
        self._start()

    def update(self, batch: Batch, steps_sampled: int, seeds: np.random.SeedSequence) -> Update:
        state = skate.put((self._learner.module.get_state(), self._learner.get_state()))
        orders = [
            [state, skate.put((shard, steps_sampled, seeds))] for shard in _shards(batch, self._config.num_learners)
        ]
        updates, states = zip(*self._ask(orders), strict=True)
        self._learner.module.set_state(states[0][0])
        self._learner.set_state(states[0][1])
        metrics = {name: statistics.fmean(each.metrics[name] for each in updates) for name in updates[0].metrics}
        td_errors = None if updates[0].td_errors is None else np.concatenate([each.td_errors for each in updates])
        return Update(metrics, td_errors)

    def stop(self) -> None:
        if self._finalizer.detach():
            _close(self._desk)
            concurrent.futures.wait([self._fit], _CLOSING_S)

    def _start(self) -> None:
        config, learner = self._config, self._learner
        self._desk: Any = skate.remote(_Desk).options(num_cpus=0).remote(config.num_learners)
        self._fit: concurrent.futures.Future[None] = concurrent.futures.Future()
        loop_config = {"desk": self._desk, "config": config, "class": type(learner), "plan": learner.module.blueprint}
        threading.Thread(target=_fit, args=(loop_config, self._fit), name="skate.rl learners", daemon=True).start()
        # A finalizer may run on any thread, even one that holds the locks that closing needs.
        self._finalizer = weakref.finalize(self, threading.Thread(target=_close, args=(self._desk,), daemon=True).start)
        self._finalizer.atexit = False

    def _ask(self, orders: list[Any]) -> list[Any]:
        restarts = itertools.count()
        while True:
            if not self._finalizer.alive:
                self._start()
            try:
                replies = self._desk.ask.remote(orders).future()
                concurrent.futures.wait([replies, self._fit], return_when=concurrent.futures.FIRST_COMPLETED)
                if not replies.done():
                    self._fit.result()
                return list(replies.result())
            except BaseException as error:
                self.stop()
                cause = next(iter(getattr(error, "worker_failures", {0: error}).values()))
                if isinstance(cause, RayTaskError):
                    raise cause from None
                if not isinstance(cause, RayError) or next(restarts) == _RESTARTS_IN_A_ROW:
                    raise
                logger.warning("A learner was lost, and new ones repeat the update. %s", error)


class _Desk:
    """The actor where the driver leaves orders, and the ranks their replies. They end when it does."""

    def __init__(self, rank_count: int) -> None:
        self._orders: list[asyncio.Queue[Any]] = [asyncio.Queue() for _ in range(rank_count)]
        self._replies: list[asyncio.Queue[Any]] = [asyncio.Queue() for _ in range(rank_count)]

    async def ask(self, orders: list[Any]) -> list[Any]:
        for queue, order in zip(self._orders, orders, strict=True):
            queue.put_nowait(order)
        return [await queue.get() for queue in self._replies]

    async def next_order(self, rank: int, reply: Any) -> Any:
        if reply is not None:
            self._replies[rank].put_nowait(reply)
        return await self._orders[rank].get()


def _close(desk: Any) -> None:
    with contextlib.suppress(RayError):  # the cluster may have ended first
        if skate.is_initialized():
            skate.kill(desk)


def _fit(loop_config: dict[str, Any], outcome: concurrent.futures.Future[None]) -> None:
    config = loop_config["config"]
    try:
        with tempfile.TemporaryDirectory(prefix="learners-", dir=scratch_dir()) as folder:
            bundle = {"CPU": 0} | learner_bundle(config)
            TorchTrainer(
                _learn,
                train_loop_config=loop_config,
                torch_config=TorchConfig(backend="gloo" if config._fake_gpus else None),
                scaling_config=train.ScalingConfig(
                    num_workers=config.num_learners, use_gpu="GPU" in bundle, resources_per_worker=bundle
                ),
                run_config=train.RunConfig(storage_path=folder, verbose=0),
            ).fit()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)


def _learn(loop_config: dict[str, Any]) -> None:
    config, rank = loop_config["config"], train.get_context().get_world_rank()
    is_on_gpu = device_for("num_gpus_per_learner", config).type == "cuda"
    module = make_module(loop_config["plan"]).to(get_device() if is_on_gpu else torch.device("cpu"))
    learner: Learner = loop_config["class"](config, module)
    learner.join_ranks(prepare_model)
    reply = None
    while True:
        try:
            order = skate.get(loop_config["desk"].next_order.remote(rank, reply))
        except RayActorError:
            return
        (weights, state), work = skate.get(order)
        module.set_state(weights)
        learner.set_state(state)
        update = learner.update(*work)
        reply = update, None if rank else (module.get_state(), learner.get_state())


def _shards(batch: Batch, count: int) -> list[Batch]:
    """Rollouts are dealt out by environment where that is even, since a cut in time shortens their returns."""
    shape = batch["rewards"].shape
    axis = int(len(shape) == 2 and (shape[1] % count == 0 or shape[1] > shape[0]))
    pieces = {name: np.array_split(values, count, axis) for name, values in batch.items()}
    return [{name: np.array(each[rank]) for name, each in pieces.items()} for rank in range(count)]
