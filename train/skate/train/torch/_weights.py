"""Samples the weights that a rank's optimizers train, for `_drift` to compare.

A step costs one copy of a few numbers, which stays on their device, so a GPU is not made to wait.
"""

from __future__ import annotations

import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Sequence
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
# torch has no public way to tell these. Without them, the error names parallel_strategy=None as the remedy.
_MARKS = (_OWN, "_fsdp_flattened", "_ddp_ignored")


def leave_apart(model: Any) -> None:
    """Say that each rank is meant to have other weights in this model."""
    for parameter in model.parameters():
        setattr(parameter, _OWN, True)


class _Watched(NamedTuple):
    key: int
    size: int
    parameters: list[Any]


class WeightWatch:
    """Hears of the steps of every optimizer in the process, whichever library made it."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}
        """By the parameters' shapes, so that a history goes on when each round has a new optimizer, or a new copy."""
        self._optimizers: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        register_optimizer_step_pre_hook(self._before_step)

    def sample(self) -> Samples:
        if dist.get_pg_count() > 1:
            return None  # the program has divided the ranks, perhaps to give each a part of the model
        histories = self._histories.copy().items()
        return {key: history.sample() for key, history in histories if all(map(_is_replica, history.parameters))}

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        key, size, parameters = self._optimizers.get(optimizer) or self._add(optimizer)
        if parameters and not (parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            if key not in self._histories:
                self._histories[key] = _History(size, parameters)
            self._histories[key].note_step(parameters)

    def _add(self, optimizer: Any) -> _Watched:
        replicas, own = list(filter(_is_replica, _parameters(optimizer))), set(map(id, _parameters(optimizer)))
        key = zlib.crc32(repr([tuple(each.shape) for each in replicas]).encode())
        # ZeRO has an inner optimizer, of other parameters on each rank.
        is_inner = any(own < set(map(id, _parameters(other))) for other in self._optimizers)
        watched = _Watched(key, sum(map(torch.numel, replicas)), [] if is_inner else _choose(replicas))
        self._optimizers[optimizer] = watched
        weakref.finalize(optimizer, self._forget_if_aside, key).atexit = False
        return watched

    def _forget_if_aside(self, key: int) -> None:
        """An optimizer that another outlives had a job on the side, such as a linear probe during validation."""
        if (living := {each.key for each in self._optimizers.values() if each.parameters}) and key not in living:
            self._histories.pop(key, None)


class _History:
    def __init__(self, size: int, parameters: list[Any]) -> None:
        self._size, self.parameters = size, parameters
        self._steps = 0
        self._at_start = _values(parameters)
        self._in_training: tuple[int, Values] | None = None
        self._traced = len(parameters) - 1
        self._untrained: set[int] = set()
        self._copies: deque[Any] = deque(maxlen=PATIENCE_STEPS)
        self._trail: deque[int] = deque(maxlen=PATIENCE_STEPS)

    def note_step(self, parameters: list[Any]) -> None:
        self.parameters, step = parameters, self._steps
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
        return Sample(self._size, self._steps, self._at_start, self._in_training, now, trail)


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
