"""An algorithm's env runners. Use a group from one thread."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import skate
from skate.exceptions import ObjectLostError, RayActorError, RayError, RayTaskError
from skate.rl import _seeds
from skate.rl._environments import EnvSource
from skate.rl._placement import runner_options
from skate.rl._runner import EnvRunner, Sample
from skate.rl.core.rl_module import RLModule
from skate.rl.env import EnvError

if TYPE_CHECKING:
    from skate.rl.algorithms.algorithm_config import AlgorithmConfig

logger = logging.getLogger("skate.rl")

_DEATHS_IN_A_ROW = 4
_WARN_S = 60.0
_CLOSING_S = 5.0

_Runner: Any = skate.remote(EnvRunner)


class RunnerGroup:
    """The group of a config with no env runners: a single one in this process, which acts with the learner's module."""

    def __init__(self, config: AlgorithmConfig, source: EnvSource, seeds: np.random.SeedSequence) -> None:
        self.restarts = 0
        self.replaced: list[int] = []
        """The indices of the runners that were replaced, for the caller to take."""
        self.local_env_runner = EnvRunner(config, source, 0, seeds)

    def spaces(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.local_env_runner.spaces()

    def publish(self, module: RLModule) -> None:
        """Have the samples that are asked for from now on use these weights."""
        self.local_env_runner.module = module

    def sample(self, steps: int) -> list[Sample]:
        """Have each runner take this many steps in each of its environments. The samples are in the runners' order."""
        return [self.local_env_runner.sample(None, steps)]

    def next_sample(self, steps: int) -> tuple[Sample, int]:
        """Keep every runner busy, and return the first sample that is ready, with how many publications it missed."""
        return self.local_env_runner.sample(None, steps), 0

    def play(self, copies: list[list[int]], afresh: bool, most_steps: float, limit_s: float) -> list[Sample]:
        """Have each runner finish the episodes of some of its copies, as `EnvRunner.play` does."""
        return [self.local_env_runner.play(None, copies[0], afresh, most_steps, limit_s)]

    def reseed(self, seeds: np.random.SeedSequence) -> None:
        self.local_env_runner.reseed(seeds)

    def foreach_env_runner(self, func: Callable[[Any], Any]) -> list[Any]:
        """Call a function on each runner that has environments, and return the results."""
        return [self.local_env_runner.apply(func)]

    def foreach_env(self, func: Callable[[Any], Any]) -> list[list[Any]]:
        return self.foreach_env_runner(lambda runner: [func(env) for env in runner.env.envs])

    def num_healthy_remote_workers(self) -> int:
        return 0

    def stop(self) -> None:
        self.local_env_runner.close()


@dataclass(eq=False)
class _Slot:
    """A runner's place in the group, which outlives its actor."""

    index: int
    actor: Any = None
    generation: int = 0
    deaths_in_a_row: int = 0
    silent_since: float = 0.0
    """Its last answer, or the moment that it was given work after being idle."""
    warned_at: float = 0.0


@dataclass(frozen=True)
class _Call:
    slot: _Slot
    method: str
    args: tuple[Any, ...]
    publication: int


_Calls = dict[skate.ObjectRef[Any], _Call]


class RemoteRunnerGroup(RunnerGroup):
    """Actors. One that dies is replaced, and its calls are made again."""

    def __init__(
        self, config: AlgorithmConfig, source: EnvSource, seeds: np.random.SeedSequence, first_position: int
    ) -> None:
        self.restarts, self.replaced = 0, []
        self._config, self._source, self._seeds, self._first_position = config, source, seeds, first_position
        self._weights: skate.ObjectRef[Any] | None = None
        self._publications = 0
        self._streaming: _Calls = {}
        self._slots = [_Slot(index + 1) for index in range(config.num_env_runners)]
        for slot in self._slots:
            self._start(slot)

    def spaces(self) -> tuple[dict[str, Any], dict[str, Any]]:
        found: list[tuple[dict[str, Any], dict[str, Any]]] = self._each("spaces", [()] * len(self._slots))
        for index, other in enumerate(found, 1):
            if other != found[0]:
                raise EnvError(f"The environment {self._source.name} has other spaces in env runner {index} than in 1.")
        return found[0]

    def publish(self, module: RLModule) -> None:
        self._weights = skate.put(module.get_state())
        self._publications += 1

    def sample(self, steps: int) -> list[Sample]:
        return self._each("sample", [(self._weights, steps)] * len(self._slots))

    def next_sample(self, steps: int) -> tuple[Sample, int]:
        queued = [call.slot for call in self._streaming.values()]
        for slot in self._slots:
            for _ in range(self._config.max_requests_in_flight_per_env_runner - queued.count(slot)):
                self._send(_Call(slot, "sample", (self._weights, steps), self._publications), self._streaming)
        call, sample = self._receive(self._streaming)
        self._send(_Call(call.slot, "sample", (self._weights, steps), self._publications), self._streaming)
        return sample, self._publications - call.publication

    def play(self, copies: list[list[int]], afresh: bool, most_steps: float, limit_s: float) -> list[Sample]:
        return self._each("play", [(self._weights, own, afresh, most_steps, limit_s) for own in copies])

    def reseed(self, seeds: np.random.SeedSequence) -> None:
        self._seeds, self._streaming = seeds, {}
        self._each("reseed", [(self._seeds_of(slot),) for slot in self._slots])

    def foreach_env_runner(self, func: Callable[[Any], Any]) -> list[Any]:
        return self._each("apply", [(func,)] * len(self._slots))

    def num_healthy_remote_workers(self) -> int:
        return len(self._slots)

    def stop(self) -> None:
        slots, streaming = self._slots, list(self._streaming)
        self._slots, self._streaming, self._weights = [], {}, None
        with contextlib.suppress(RayError):  # the cluster may have ended first
            if slots and skate.is_initialized():
                closing = [slot.actor.close.remote() for slot in slots]
                skate.wait(closing, num_returns=len(closing), timeout=_CLOSING_S)
                for slot in slots:
                    skate.kill(slot.actor)
                _ignore(streaming + closing)

    def _each(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[Any]:
        calls: _Calls = {}
        for slot, own in zip(self._slots, args, strict=True):
            self._send(_Call(slot, method, own, self._publications), calls)
        try:
            answers = {call.slot: answer for call, answer in [self._receive(calls) for _ in self._slots]}
        except Exception:
            _ignore(list(calls))  # the others are likely to fail alike
            raise
        return [answers[slot] for slot in self._slots]

    def _send(self, call: _Call, calls: _Calls) -> None:
        if all(other.slot is not call.slot for other in calls.values()):
            call.slot.silent_since = time.monotonic()
        calls[getattr(call.slot.actor, call.method).remote(*call.args)] = call

    def _receive(self, calls: _Calls) -> tuple[_Call, Any]:
        """Take the oldest call that has been answered out of `calls`."""
        while True:
            ready = skate.wait(list(calls), timeout=min(1, self._config.sample_timeout_s or 1))[0]
            self._check_silence(calls)
            if not ready or ready[0] not in calls:
                continue
            call = calls[ready[0]]
            try:
                answer = skate.get(ready[0])
            except RayTaskError:
                del calls[ready[0]]
                raise
            except (RayActorError, ObjectLostError) as error:
                self._replace(call.slot, str(error), calls)
            else:
                del calls[ready[0]]
                call.slot.silent_since = time.monotonic()
                if call.method != "spaces":
                    call.slot.deaths_in_a_row = 0
                return call, answer

    def _check_silence(self, calls: _Calls) -> None:
        limit_s, now = self._config.sample_timeout_s, time.monotonic()
        oldest = {call.slot: ref for ref, call in reversed(calls.items())}
        for slot, ref in oldest.items():
            silence_s = now - slot.silent_since
            is_late = calls[ref].method == "sample" and limit_s is not None and silence_s > limit_s
            is_due = now - max(slot.silent_since, slot.warned_at) > _WARN_S
            if (is_late or is_due) and not skate.wait([ref], timeout=0)[0]:
                if is_late:
                    self._replace(slot, f"It took longer than sample_timeout_s={limit_s} over a sample.", calls)
                else:
                    slot.warned_at = now
                    logger.warning(
                        "Env runner %d of %s has been silent for %d s. To replace it, set sample_timeout_s.",
                        *(slot.index, self._source.name, silence_s),
                    )

    def _replace(self, slot: _Slot, reason: str, calls: _Calls) -> None:
        config, who = self._config, f"Env runner {slot.index} of {self._source.name}"
        slot.deaths_in_a_row += 1
        skate.kill(slot.actor)
        if not config.restart_failed_env_runners or self.restarts >= config.max_num_env_runner_restarts:
            raise EnvError(f"{who} was lost, and the config's fault_tolerance() allows no restart. {reason}")
        if slot.deaths_in_a_row >= _DEATHS_IN_A_ROW:
            raise EnvError(
                f"{who} was lost {slot.deaths_in_a_row} times in a row, so the environment is the likely cause. "
                f"Run it with num_env_runners=0 to debug it. {reason}"
            )
        logger.warning("%s was lost, and is being replaced. %s", who, reason)
        slot.generation += 1
        self.restarts += 1
        self.replaced.append(slot.index)
        self._start(slot)
        for pending in (self._streaming, calls) if calls is not self._streaming else (calls,):
            lost = [ref for ref, call in pending.items() if call.slot is slot]
            _ignore(lost)
            for call in [pending.pop(ref) for ref in lost]:
                self._send(call, pending)

    def _start(self, slot: _Slot) -> None:
        options = runner_options(self._config, self._first_position + slot.index - 1)
        slot.actor = _Runner.options(**options).remote(self._config, self._source, slot.index, self._seeds_of(slot))

    def _seeds_of(self, slot: _Slot) -> np.random.SeedSequence:
        return _seeds.branch(self._seeds, slot.index, slot.generation)


def _ignore(refs: list[skate.ObjectRef[Any]]) -> None:
    """Read these calls' errors once they come, so that they are not logged as unread."""
    for ref in refs:
        ref.future()
