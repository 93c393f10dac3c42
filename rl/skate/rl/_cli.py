"""The `skate rl` commands. Every `skate` command imports this, so it must stay light."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from skate._common.commands import Reporting
from skate.rl._registry import NAMES, algorithm_class


@click.group(cls=Reporting, mendable=(FloatingPointError, NotImplementedError))
def rl() -> None:
    """Train and evaluate agents."""
    sys.path.insert(0, os.getcwd())  # for MODULE:CLASS


def _options(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE.")
        try:
            options[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            options[name] = text
    return options


_set = click.option(
    "--set",
    "options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_options,
    help="An option of the config, with a word or JSON as its value. Repeat it for more.",
)
_seed = click.option("--seed", type=click.IntRange(0), help="Makes the run repeatable.")
_ENV_HELP = "A Gymnasium id, or MODULE:CLASS."


@rl.command()
@click.option(
    "--algo", type=click.Choice(NAMES, case_sensitive=False), default="PPO", help="The algorithm. By default, PPO."
)
@click.option("--env", required=True, help=_ENV_HELP)
@click.option("--steps", type=click.IntRange(1), default=200_000, show_default=True, help="Stop after this many.")
@click.option("--stop-return", type=float, help="Stop at this mean return. By default, the environment's threshold.")
@click.option("--output", "-o", type=click.Path(file_okay=False, path_type=Path), help="By default, in ~/ray_results.")
@_seed
@_set
def train(
    algo: str,
    env: str,
    steps: int,
    stop_return: float | None,
    output: Path | None,
    seed: int | None,
    options: dict[str, Any],
) -> None:
    """Train an agent, and write a checkpoint, a learning curve and TensorBoard's files.

    Ctrl-C ends training early, and keeps what has been learned.
    """
    if output is not None and (output / "checkpoint").exists():
        raise click.UsageError(f"{output} holds a run already. Choose another --output, or remove it.")
    from skate.rl._session import run

    brisk = {"min_time_s_per_iteration": 1} if algo == "IMPALA" else {}
    config = {**brisk, "seed": seed, "log_dir": output and str(output), **options}
    with algorithm_class(algo)(config, env) as algorithm:
        run(algorithm, steps, stop_return)


@rl.command()
@click.argument("checkpoint")
@click.option("--episodes", type=click.IntRange(1), default=10, show_default=True, help="How many to play.")
@click.option("--env", help=f"{_ENV_HELP} By default, the one that it was trained in.")
@click.option("--explore", is_flag=True, help="Draw actions as in training, instead of taking the best.")
@_seed
@_set
def evaluate(
    checkpoint: str, episodes: int, env: str | None, explore: bool, seed: int | None, options: dict[str, Any]
) -> None:
    """Play episodes with the policy in CHECKPOINT, and print their returns. It needs no cluster or GPU."""
    here = ("num_env_runners", "evaluation_num_env_runners", "num_learners", "num_gpus", "num_gpus_per_learner")
    overrides: dict[str, Any] = dict.fromkeys(here, 0) | {
        "callbacks": None,
        "callback_functions": {},
        "evaluation_config": {"explore": explore},
        "evaluation_duration": episodes,
        "evaluation_duration_unit": "episodes",
        "evaluation_sample_timeout_s": None,
        "seed": seed,
        **({"env": env} if env else {}),
    }
    from skate.rl import Algorithm

    folder = inner if (inner := Path(checkpoint, "checkpoint")).is_dir() else checkpoint
    with Algorithm.from_checkpoint(folder, **overrides | options) as algorithm:
        found = algorithm.evaluate()["env_runners"]
    click.echo(
        f"Mean return {found['episode_return_mean']:.2f} over {found['num_episodes']} episodes "
        f"(from {found['episode_return_min']:.2f} to {found['episode_return_max']:.2f}), "
        f"mean length {found['episode_len_mean']:.1f}."
    )
