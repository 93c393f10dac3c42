"""A run of `skate rl train`: its progress in the terminal, its checkpoints and its learning curve."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from skate.rl.algorithms import Algorithm

_SAVE_EVERY_S = 60.0
_PRINT_EVERY_S = 2.0
_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 16

Point = tuple[int, float, float, float]
"""The steps so far, and the mean, lowest and highest of the recent returns."""


def run(algorithm: Algorithm, most_steps: int, goal: float | None) -> None:
    env, folder = algorithm.config.env, Path(algorithm.logdir)
    if goal is None and env in gymnasium.registry:
        goal = gymnasium.spec(env).reward_threshold
    title, points = f"{type(algorithm).__name__} on {env}", list[Point]()

    def save() -> None:
        algorithm.save(folder / "checkpoint")
        _draw(points, title, goal).savefig(folder / "learning_curve.png")

    ending = f"Stopped at the limit of {most_steps:,} steps."
    saved_at = printed_at = began = time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(None), TimeElapsedColumn()
    with Progress(*columns, expand=True, transient=True) as display:
        bar, steps = display.add_task(title, total=most_steps), 0
        display.console.out(f"Training {title}, in {folder}", highlight=False)
        try:
            while steps < most_steps:
                recent = algorithm.train()["env_runners"]
                steps, now = recent["num_env_steps_sampled_lifetime"], time.monotonic()
                if not math.isnan(mean := recent["episode_return_mean"]):
                    points.append((steps, mean, recent["episode_return_min"], recent["episode_return_max"]))
                status = _status(steps, now - began, points)
                display.update(bar, completed=steps, description=f"{status} {_sparkline(points)}")
                if not display.console.is_terminal and now - printed_at > _PRINT_EVERY_S:
                    display.console.out(status)
                    printed_at = now
                if goal is not None and mean >= goal:
                    ending = f"Reached a mean return of {goal:g}."
                    break
                if now - saved_at > _SAVE_EVERY_S:
                    save()
                    saved_at = now
        except KeyboardInterrupt:
            ending = "Interrupted."
        except Exception as error:
            if steps and not isinstance(error, FloatingPointError):  # whose weights are ruined
                with contextlib.suppress(OSError):
                    save()
            raise
    save()
    print(_status(steps, time.monotonic() - began, points), ending, sep="\n")
    print(f"Checkpoint:     {folder / 'checkpoint'}\nLearning curve: {folder / 'learning_curve.png'}")


def _status(steps: int, seconds: float, points: Sequence[Point]) -> str:
    outcome = f"mean return {points[-1][1]:.1f}" if points else "no episode has ended"
    return f"{steps:,} steps, {steps / seconds:,.0f}/s, {outcome}"


def _sparkline(points: Sequence[Point]) -> str:
    means = [point[1] for point in points[:: -math.ceil(len(points) / _SPARK_WIDTH) or 1]][::-1]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(_BARS[round((mean - low) / (high - low or 1) * (len(_BARS) - 1))] for mean in means)


def _draw(points: Sequence[Point], title: str, goal: float | None) -> Any:
    figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    steps, means, lows, highs = zip(*points, strict=True) if points else [()] * 4
    axes.plot(steps, means, marker="." if len(points) < 30 else "", label="Mean of recent episodes")
    axes.fill_between(steps, lows, highs, alpha=0.15, linewidth=0, label="Lowest to highest")
    if goal is not None and math.isfinite(goal):
        axes.axhline(goal, color="gray", linestyle="--", linewidth=1, label="Goal")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Environment steps", ylabel="Return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
