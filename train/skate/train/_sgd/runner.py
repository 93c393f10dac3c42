"""Drives one rank's operator. The driver calls these methods on every rank at once."""

from __future__ import annotations

import copy
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from skate._common.checks import check_type
from skate._common.packages import require
from skate.train._metrics import plain
from skate.train._rank import rank_session
from skate.train._session import get_context
from skate.train._sgd.meters import BATCH_SIZE
from skate.train._sgd.operator import Options, TrainingOperator

FORMAT_VERSION = 1
_PARTS = ("models", "optimizers", "schedulers")
_END = object()


class _Passes:
    """Goes through a loader again and again, and knows how far it is."""

    def __init__(self, name: str, loader: Iterable[Any] | None) -> None:
        self._name, self._loader = name, loader
        self.go_to(0, 0)

    def go_to(self, epoch: int, position: int) -> None:
        self.epoch, self.position = epoch, position
        self._batches: Iterator[Any] | None = None

    def take(self, count: int | None) -> Iterator[Any]:
        """The next `count` batches or, without it, one whole pass."""
        if self._loader is None:
            raise ValueError(f"The operator has no {self._name}. Pass one to register_data() in its setup().")
        if count is not None:
            return itertools.islice(self._endless(), count)
        if self.position:
            self.go_to(self.epoch + 1, 0)
        return self._rest_of_pass()

    def _endless(self) -> Iterator[Any]:
        while True:
            was_at_start = self.position == 0
            batches = self._rest_of_pass()
            if (first := next(batches, _END)) is not _END:
                yield first
                yield from batches
            elif was_at_start:
                raise ValueError(f"The operator's {self._name} has no batches.")

    def _rest_of_pass(self) -> Iterator[Any]:
        assert self._loader is not None
        if self._batches is None:
            for name in ("sampler", "batch_sampler"):
                if hasattr(sampler := getattr(self._loader, name, None), "set_epoch"):
                    sampler.set_epoch(self.epoch)  # type: ignore[union-attr]
            self._batches = itertools.islice(self._loader, self.position, None)
        for batch in self._batches:
            self.position += 1
            yield batch
        self.go_to(self.epoch + 1, 0)


class Runner:
    def __init__(self, operator: TrainingOperator) -> None:
        self._operator, self._registered = operator, operator._registered
        if not self._registered.models:
            raise ValueError(f"{type(operator).__name__}.setup() must call self.register(models=..., optimizers=...).")
        self._training = _Passes("train_loader", self._registered.train_loader)
        self._validation = _Passes("validation_loader", self._registered.validation_loader)

    def train(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> dict[str, Any]:
        passes = self._training
        batches = passes.take(num_steps)
        epoch = passes.epoch
        info = {"epoch_idx": epoch, "num_steps": num_steps, **info}
        metrics = self._timed("train_epoch", profile, lambda: self._operator.train_epoch(batches, info))
        if num_steps is None:
            passes.go_to(epoch + 1, 0)  # even if the operator did not take every batch
        return {"epoch": passes.epoch, **metrics}

    def validate(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> dict[str, Any]:
        from skate.train.torch._loaders import count_new_batches

        batches = self._validation.take(num_steps)
        # Not none at all, since in a first batch DDP may wait for every rank.
        if num_steps is None and (count := count_new_batches(self._registered.validation_loader)):
            batches = itertools.islice(batches, count)
        return self._timed("validation", profile, lambda: self._operator.validate(batches, info))

    def _timed(self, name: str, profile: bool, work: Callable[[], Any]) -> dict[str, Any]:
        with self._operator.timers.record(name):
            metrics = work()
        check_type(f"The result of the operator's {name}", metrics, (Mapping, type(None)), "a dict of metrics")
        times = self._operator.timers.take()
        return dict(plain(dict(metrics or {}))) | ({"profile": times} if profile else {})

    def step_schedulers(self, metric: float) -> None:
        if not self._registered.schedulers:
            raise ValueError("The operator has no scheduler. Pass one to register() in its setup().")
        for scheduler in self._registered.schedulers:
            scheduler.step(metric)

    def apply(self, function: Callable[[TrainingOperator], Any]) -> Any:
        return function(self._operator)

    def models(self, to_cpu: bool) -> list[Any]:
        if get_context().world_rank:
            return []
        return [copy.deepcopy(model).cpu() if to_cpu else model for model in self._registered.models]

    def snapshot(self) -> bytes:
        state = {part: [each.state_dict() for each in getattr(self._registered, part)] for part in _PARTS}
        counts = {
            "epoch": self._training.epoch,
            "position": self._training.position,
            "step": self._operator.global_step,
            "samples_per_step": self._samples_per_step(),
        }
        own = {"operator": self._operator.state_dict(), "scaler": self._operator._scaler.state_dict()}
        return dump({"format_version": FORMAT_VERSION, **counts, **state, **own})

    def restore(self, snapshot: bytes) -> None:
        self._load(parse(snapshot))

    def _load(self, state: Mapping[str, Any]) -> None:
        for part in _PARTS:
            registered, saved = getattr(self._registered, part), state.get(part, [])
            if len(registered) != len(saved):
                raise ValueError(f"The state has {len(saved)} {part}, but the operator has {len(registered)}.")
            for each, own in zip(registered, saved, strict=True):
                each.load_state_dict(own)
        position = state.get("position", 0)
        if (before := state.get("samples_per_step")) and (now := self._samples_per_step()):
            position = position * before // now  # with another number of workers, a step covers other samples
        self._training.go_to(state.get("epoch", 0), position)
        self._operator.global_step = state.get("step", 0)
        if state.get("scaler"):
            self._operator._scaler.load_state_dict(state["scaler"])
        self._operator.load_state_dict(state.get("operator"))

    def own_snapshot(self) -> bytes:
        """What a new worker of this rank needs besides rank 0's snapshot."""
        if get_context().world_rank == 0 or not self._operator._options.wrap_ddp:
            return self.snapshot()
        own = self._operator.state_dict()
        return b"" if own is None else dump({"operator": own})

    def restore_own(self, first: bytes, own: bytes) -> None:
        self._load(parse(first) | (parse(own) if own else {}))

    def _samples_per_step(self) -> int | None:
        """Over all workers, if the loader is divided among them."""
        loader = self._registered.train_loader
        ranks = getattr(getattr(loader, "sampler", None), "num_replicas", None)
        return ranks and ranks * (getattr(loader, "batch_size", None) or 1)


def dump(state: Mapping[str, Any]) -> bytes:
    file = io.BytesIO()
    require("torch", "train").save(dict(state), file, pickle_module=cloudpickle)
    return file.getvalue()


def parse(snapshot: bytes) -> dict[str, Any]:
    """An operator's own state may be anything, so this unpickles without restriction."""
    state: dict[str, Any] = require("torch", "train").load(io.BytesIO(snapshot), map_location="cpu", weights_only=False)
    return state


def set_up(
    operator_class: type[TrainingOperator], config: dict[str, Any], options: Options, hook: Callable[[], Any] | None
) -> None:
    session = rank_session()
    assert session is not None
    if hook is not None:
        hook()
    if BATCH_SIZE in config:
        config = config | {BATCH_SIZE: max(1, config[BATCH_SIZE] // session.context.world_size)}
    session.state["runner"] = Runner(operator_class(config, options))


@dataclass(frozen=True)
class Outcome:
    value: Any
    snapshot: bytes = b""
    weights: Any = None
    """The backend's sample of them."""


def call(method: str, args: tuple[Any, ...], with_snapshot: bool) -> Outcome:
    """Call a method of this rank's runner, and perhaps add the rank's state, as the method left it."""
    session = rank_session()
    assert session is not None
    runner: Runner = session.state["runner"]
    value = getattr(runner, method)(*args)
    return Outcome(value, runner.own_snapshot(), session.backend.sample_weights()) if with_snapshot else Outcome(value)
