"""Numbers the passes over a loader, and gives each a seed that is the same on every rank and after a restart."""

from __future__ import annotations

import contextlib
import operator
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from skate.train._rank import rank_session

_PASSES_PER_REPORT = 1009


class Epochs:
    """Until `set` is called, the count starts afresh from the number of the run's reports.

    A resumed run knows that number, so it goes on with the orders that it would have had. And ranks that have made
    unequally many passes agree again after the next report.
    """

    def __init__(self) -> None:
        self.changes = 0
        self._next = self._looks = self._reports = 0
        self._last = 0, 0
        self._is_set = False

    def set(self, epoch: int) -> None:
        self._next, self._looks, self._is_set = operator.index(epoch), 0, True
        self.changes += 1

    @property
    def upcoming(self) -> int:
        if not self._is_set and (reports := _count_reports()) != self._reports:
            self._reports, self._next, self._looks = reports, reports * _PASSES_PER_REPORT, 0
        return self._next

    def begin(self) -> tuple[int, int]:
        """The number of a new pass, and how often it has been begun and taken back."""
        self._last = self.upcoming, self._looks
        self._next, self._looks = self._next + 1, 0
        self.changes += 1
        return self._last

    def take_back(self, most_looks: int) -> None:
        """The last pass was only a look at one batch, which one rank may take without the others."""
        number, looks = self._last
        if looks < most_looks and self._next == number + 1:
            self._next, self._looks = number, looks + 1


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
