"""Numbers the passes over a loader, and gives each a seed that is the same on every rank and after a restart."""

from __future__ import annotations

import contextlib
import operator
import random
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from skate.train._rank import rank_session
from skate.train.torch._activity import Activity

_EPOCHS_PER_REPORT = 1009
_MOST_LOOKS = 4
"""A program that makes more passes than this without a step trains in some way that cannot be seen."""


class Turn(NamedTuple):
    epoch: int
    """The same on every rank. It decides which samples each gets."""
    repeats: int
    """How many passes this rank has made in that epoch already."""


class Place(NamedTuple):
    """A point of the program, by what one rank cannot change by reading or stepping alone."""

    sets: int
    first_epoch: int
    exchanges: int


class Epochs:
    """An epoch ends once the rank has trained, so a pass that only reads, perhaps on one rank, ends none.

    Until `set` is called, the count starts afresh from the number of the run's reports. A resumed run knows that
    number, so it goes on with the orders that it would have had.
    """

    def __init__(self) -> None:
        self.agree: Callable[[Place, int], int] | None = None
        """Given a place in the program and this rank's count, the count that all ranks use there."""
        self._thread = threading.get_ident()
        self._reports, self._sets = _count_reports(), 0
        self._trains_in_passes = False
        self._start(self._reports * _EPOCHS_PER_REPORT, is_given=self._reports > 0)

    def set(self, epoch: int) -> None:
        self._sets += 1
        self._start(operator.index(epoch), is_given=True)

    def _start(self, epoch: int, is_given: bool) -> None:
        self._first = self._epoch = epoch
        self._looks_left = _MOST_LOOKS if is_given or self._trains_in_passes else 0
        self._steps: int | None = None
        self._is_over = False
        self._passes: Counter[bool] = Counter()
        """Those of this epoch, by whether gradients were enabled, so that scoring leaves training's order alone."""

    @property
    def is_in_background(self) -> bool:
        """Such a thread begins a pass at no fixed point of training."""
        return threading.get_ident() != self._thread

    @property
    def upcoming(self) -> int:
        if not self._sets and (reports := _count_reports()) != self._reports:
            self._reports = reports
            self._start(reports * _EPOCHS_PER_REPORT, is_given=False)
        epoch = self._epoch
        if self._steps is None:
            return epoch
        return epoch + (self._is_over or self.is_in_background or self._steps != Activity.of(rank_session()).steps)

    def begin(self) -> Turn:
        epoch, now = self.upcoming, Activity.of(rank_session())
        if self.agree is not None:  # counts differ if one rank has fitted something on the side
            epoch = self.agree(Place(self._sets, self._first, now.exchanges), epoch)
        if epoch != self._epoch:
            self._epoch, self._looks_left = epoch, 0
            self._passes.clear()
        self._steps, self._is_over = now.steps, False
        self._passes[torch.is_grad_enabled()] += 1
        return Turn(epoch, self._passes[torch.is_grad_enabled()] - 1)

    def end(self, before: Activity, after: Activity) -> None:
        """A pass has been dropped. These are from when it began and when it was last read."""
        if before.steps != after.steps:
            self._trains_in_passes = True
        elif not torch.is_grad_enabled():
            return
        elif not self._looks_left:
            self._is_over |= before.exchanges != after.exchanges  # the ranks average and update by hand
        elif self._passes[True]:
            # A resumed run must have the same first order, whichever looks it has skipped or taken again.
            self._looks_left -= 1
            self._passes[True] -= 1


def _count_reports() -> int:
    return session.reports if (session := rank_session()) else 0


def mix(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def choose_seed(generator: Any, length: int) -> int:
    """A seed for a loader of that length, which follows the seed of `generator`, or else torch's.

    It is not drawn from the generator, whose state depends on whether the run has been resumed. The state only tells
    apart loaders that would otherwise have one order.
    """
    generator = generator if isinstance(generator, torch.Generator) else None
    session, source = rank_session(), generator or torch.default_generator
    backend: Any = session and session.backend
    seed, state = source.initial_seed(), zlib.crc32(source.get_state().numpy().tobytes())
    if generator is not None:
        torch.rand((), generator=generator, device=generator.device)  # so that the next loader finds another state
    if session is None:
        return mix(seed, state)
    # The program gave none, and a restart would change it. A short one was given before the rank began.
    if generator is None and seed == backend.seed_at_start and seed >= 2**32:
        seed = mix(session.context.experiment_name, session.context.trial_id)
    states = session.state.setdefault("generator states", {}).setdefault((session.reports, seed, length), {})
    return mix(seed, states.setdefault(state, len(states)))


class Randomness:
    """States of their own for the global generators of Python, NumPy and torch, to lend to the user's code."""

    def __init__(self, seed: int) -> None:
        generators = random.Random(seed), numpy.random.RandomState(seed), torch.Generator().manual_seed(seed)
        self._states = generators[0].getstate(), generators[1].get_state(), generators[2].get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        states, self._states = self._states, (random.getstate(), numpy.random.get_state(), torch.get_rng_state())
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
