"""Plays an evaluation so that its figures do not favour short episodes.

It goes in rounds, in which each environment plays one episode to its end. A round counts whole or not at all: the
episodes that happen to have ended at any moment are the short ones.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from skate.rl._runner import Sample, shares
from skate.rl._runner_group import RunnerGroup
from skate.rl._tally import SampleTally

if TYPE_CHECKING:
    from skate.rl.algorithms.algorithm_config import AlgorithmConfig

logger = logging.getLogger("skate.rl")


def evaluate(group: RunnerGroup, config: AlgorithmConfig) -> dict[str, Any]:
    """Return what goes under `env_runners`. `config` is the one for evaluation."""
    duration, unit = config.evaluation_duration, config.evaluation_duration_unit
    timeout_s, runners = config.evaluation_sample_timeout_s or math.inf, max(config.num_env_runners, 1)
    env_count, began = runners * config.num_envs_per_env_runner, time.monotonic()
    tally, done = SampleTally(1), 0

    def play(copies: list[list[int]], most_steps: float = math.inf) -> list[Sample]:
        limit_s = began + 2 * timeout_s - time.monotonic()
        samples = group.play(copies, not tally.steps, most_steps, limit_s)
        tally.add(samples)
        return samples

    while done < duration and (not done or time.monotonic() < began + timeout_s):
        playing = env_count if unit == "timesteps" else min(duration - done, env_count)
        copies = [list(range(count)) for count in shares(playing, runners)]
        if unit == "timesteps" and not done:
            samples = play(copies, math.ceil(duration / env_count))
            if not tally.lifetime_episodes:  # the task may have no episodes at all
                logger.warning(
                    f"No episode ended in an evaluation of {tally.steps:,} timesteps, so its returns are NaN. "
                    'Raise evaluation_duration, or count it in "episodes".'
                )
                return tally.report()
            copies = [sample.unfinished for sample in samples]
        if cut := sum(len(sample.unfinished) for sample in play(copies)):
            logger.warning(
                f"Evaluation covered {tally.lifetime_episodes} episodes, but {cut} had not ended after twice "
                f"evaluation_sample_timeout_s={timeout_s}. Its figures are NaN, since they would leave out the "
                "longest. Raise that timeout, or wrap the environment in gymnasium.wrappers.TimeLimit."
            )
            return _without_figures(tally.report())
        done = tally.steps if unit == "timesteps" else tally.lifetime_episodes
    if done < duration:
        logger.warning(
            f"Evaluation covered {done} of {duration} {unit} within evaluation_sample_timeout_s={timeout_s}. "
            "Raise that for a more exact mean."
        )
    return tally.report()


def _without_figures(result: Mapping[str, Any]) -> dict[str, Any]:
    """The counts stay, and so do all keys, which Tune may be looking for."""
    counts = SampleTally(1).report().keys()

    def blank(value: Any) -> Any:
        return {key: blank(each) for key, each in value.items()} if isinstance(value, Mapping) else math.nan

    return {key: value if key in counts and key.startswith("num_") else blank(value) for key, value in result.items()}
