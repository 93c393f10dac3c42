"""Samples the weights that a rank's optimizers train, for `_drift` to compare.

A step costs one copy of a few numbers, which stays on their device, so a GPU is not made to wait.
"""

from __future__ import annotations

import os
import reprlib
import traceback
import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from skate.train.torch._drift import PATIENCE_STEPS, Sample, Samples, Values

_PARAMETERS = 16
_VALUES = 16
_SMALL = 2**16
_SAMPLE_EVERY_STEPS = 256
_OWN = "_skate_differs_by_rank"
_PREPARED = "_skate_is_prepared"
_LAYER = 2
"""A weight and a bias."""
# torch has no public way to tell these. Without them, the error names parallel_strategy=None as the remedy.
_MARKS = (_OWN, "_fsdp_flattened", "_ddp_ignored")


def leave_apart(model: Any) -> None:
    """Say that each rank is meant to have other weights in this model."""
    for parameter in model.parameters():
        setattr(parameter, _OWN, True)


def note_prepared(model: Any) -> None:
    """Say that the ranks are meant to train this model together."""
    for parameter in model.parameters():
        setattr(parameter, _PREPARED, True)


class _Watched(NamedTuple):
    key: int
    size: int
    parameters: list[Any]
    description: str
    is_prepared: bool


class WeightWatch:
    """Hears of the steps of every optimizer in the process, whichever library made it."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}
        """By the parameters' shapes, so that a history goes on when each round has a new optimizer, or a new copy."""
        self._optimizers: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._ticks = 0
        register_optimizer_step_pre_hook(self._before_step)

    def sample(self) -> Samples:
        if dist.get_pg_count() > 1:
            return None  # the program has divided the ranks, perhaps to give each a part of the model
        histories = [(key, each) for key, each in self._histories.copy().items() if not each.stint.was_aside]
        return {key: history.sample() for key, history in histories if all(map(_is_replica, history.parameters))}

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        watched = self._optimizers.get(optimizer) or self._add(optimizer)
        key, parameters = watched.key, watched.parameters
        if parameters and not (parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            if key not in self._histories:
                self._histories[key] = _History(watched)
            history, self._ticks = self._histories[key], self._ticks + 1
            if history.parameters[0] is not parameters[0]:
                history.stint = _Stint()
            if (stint := history.stint).steps and stint.tick != self._ticks - 1:
                stint.others |= {
                    each for each, other in self._histories.copy().items() if other.stint.tick > stint.tick
                }
            stint.steps, stint.tick, stint.was_aside = stint.steps + 1, self._ticks, False
            history.note_step(watched)

    def _add(self, optimizer: Any) -> _Watched:
        replicas, own = list(filter(_is_replica, _parameters(optimizer))), set(map(id, _parameters(optimizer)))
        shapes, is_prepared = [tuple(each.shape) for each in replicas], any(hasattr(p, _PREPARED) for p in replicas)
        key = zlib.crc32(repr((shapes, is_prepared)).encode())
        description = f"of the shapes {reprlib.repr(shapes)}, which {type(optimizer).__name__} updates at {_caller()}"
        # ZeRO has an inner optimizer, of other parameters on each rank.
        is_inner = any(own < set(map(id, _parameters(other))) for other in self._optimizers)
        chosen = [] if is_inner else _choose(replicas)
        watched = _Watched(key, sum(map(torch.numel, replicas)), chosen, description, is_prepared)
        self._optimizers[optimizer] = watched
        weakref.finalize(optimizer, self._note_if_aside, key).atexit = False
        return watched

    def _note_if_aside(self, key: int) -> None:
        """An optimizer that another outlives had a job on the side, such as a linear probe during validation."""
        living, history = {each.key for each in self._optimizers.values() if each.parameters}, self._histories.get(key)
        if living and key not in living and history and not history.stint.spans_reports:
            history.stint.was_aside = living.isdisjoint(history.stint.others)


@dataclass
class _Stint:
    """The training of one model. Another of the same shapes has a new one."""

    steps: int = 0
    tick: int = 0
    """The number of its last step among those of all models."""
    steps_at_first_report: int = 0
    others: set[int] = field(default_factory=set)
    """The models that took steps between its own."""
    was_aside: bool = False

    @property
    def spans_reports(self) -> bool:
        return 0 < self.steps_at_first_report < self.steps


class _History:
    def __init__(self, watched: _Watched) -> None:
        parameters = self.parameters = watched.parameters
        self._watched, self.stint = watched, _Stint()
        self._steps = 0
        self._at_start = _values(parameters)
        self._in_training: tuple[int, Values] | None = None
        self._traced = len(parameters) - 1
        self._untrained: set[int] = set()
        self._copies: deque[Any] = deque(maxlen=PATIENCE_STEPS)
        self._trail: deque[int] = deque(maxlen=PATIENCE_STEPS)

    def note_step(self, watched: _Watched) -> None:
        parameters = self.parameters = watched.parameters
        self._watched, step = watched, self._steps
        self._steps += 1
        if step and (step.bit_count() == 1 or step % _SAMPLE_EVERY_STEPS == 0):
            self._in_training = step, (values := _values(parameters))
            if step == 2:
                self._choose_traced(values)
        # Not before: Adam's first step is a gradient's sign, on which ranks agree by chance.
        if step >= 2:
            self._copies.append(_some(parameters[self._traced]).clone())

    def _choose_traced(self, values: Values) -> None:
        """The one that best tells ranks apart is one that training moves, and that has many numbers."""
        moved = [sum(map(float.__ne__, now, start)) for now, start in zip(values, self._at_start, strict=True)]
        self._traced = max(reversed(range(len(moved))), key=moved.__getitem__)
        self._untrained = {_hash(self._at_start[self._traced])}

    def sample(self) -> Sample:
        while self._copies:
            if (mark := _hash(self._copies.popleft().tolist())) not in self._untrained:
                self._trail.append(mark)
        now, trail = _values(self.parameters), array("q", self._trail)
        stint, watched = self.stint, self._watched
        stint.steps_at_first_report = stint.steps_at_first_report or stint.steps
        is_slight = stint.steps < PATIENCE_STEPS or len(self.parameters) <= _LAYER
        return Sample(
            watched.size,
            self._steps,
            self._at_start,
            self._in_training,
            now,
            trail,
            watched.description,
            watched.is_prepared,
            is_brief=is_slight and not stint.spans_reports,
            alternates_with=frozenset(stint.others),
        )


def _caller() -> str:
    """The line outside torch that called an optimizer's `step`."""
    inside = __file__, os.path.dirname(torch.__file__) + os.sep
    frame, line = next(each for each in traceback.walk_stack(None) if not each[0].f_code.co_filename.startswith(inside))
    return f"{frame.f_code.co_filename}:{line}"


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_replica(parameter: Any) -> bool:
    """Whether every rank should have the same. A bare tensor is an input, say, and a subclass is a shard."""
    return (
        type(parameter) is torch.nn.Parameter
        and parameter.is_floating_point()
        and parameter.layout == torch.strided
        and parameter.device.type in ("cpu", "cuda")
        and not any(getattr(parameter, mark, False) for mark in _MARKS)
    )


def _choose(parameters: list[Any]) -> list[Any]:
    """A few from end to end of the model. They are kept after the program has dropped it, so they are small ones."""
    trained = [each for each in parameters if each.requires_grad and each.numel()]
    small = [each for each in trained if each.numel() <= _SMALL] or sorted(trained, key=torch.numel)[:1]
    if len(small) <= _PARAMETERS:
        return small
    return [small[index * (len(small) - 1) // (_PARAMETERS - 1)] for index in range(_PARAMETERS)]


def _some(parameter: Any) -> Any:
    # An odd stride, or all might be in one column, such as that of a pixel that is always black.
    return parameter.detach().flatten()[:: parameter.numel() // _VALUES | 1]


def _values(parameters: list[Any]) -> Values:
    return [array("d", _some(parameter).tolist()) for parameter in parameters]


def _hash(values: Sequence[float]) -> int:
    return hash(tuple(values))
