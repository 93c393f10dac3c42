"""Measure Tune's cost for each trial, beside Ray's and at scale. Keep the machine otherwise idle."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import sandbox

SIZES = (100, 1_000, 10_000)


def sweep(trainable, trials, **options):
    """Seconds for a whole `fit`, the start of the first trials included. It runs as a Ray program."""
    from ray import tune

    with tempfile.TemporaryDirectory() as storage:
        began = time.perf_counter()
        grid = tune.Tuner(
            trainable,
            param_space={"x": tune.uniform(-1, 1)},
            tune_config=tune.TuneConfig(num_samples=trials, metric="loss", mode="min", **options),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        elapsed_s = time.perf_counter() - began
    assert len({result.config["x"] for result in grid}) == trials and not grid.errors
    assert all(result.metrics["loss"] >= 0 for result in grid)
    return elapsed_s


def cheap(config):
    from ray import tune

    tune.report({"loss": config["x"] ** 2})


def with_torch(config):
    import torch
    from ray import tune

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=abs(config["x"]) / 100)
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(torch.ones(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        tune.report({"loss": loss.item()})


def overhead():
    yield "Cheap trials/s", 30 / sweep(cheap, 30)
    yield "Torch trials/s", 20 / sweep(with_torch, 20)


def scale():
    sweep(cheap, 50)
    for trials in SIZES:
        yield f"ms a trial, of {trials:,}", 1000 * sweep(cheap, trials) / trials
    for trials in SIZES:
        yield f"ms reusing actors, of {trials:,}", 1000 * sweep(cheap, trials, reuse_actors=True) / trials


def work(group):
    import ray

    ray.init(num_cpus=2, include_dashboard=False)
    for figure in {"overhead": overhead, "scale": scale}[group]():
        print(f"\nresult {json.dumps(figure)}", flush=True)


def main():
    import compare

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["overhead", "scale"], help="scale is measured on Skate alone")
    parser.add_argument("--ray", metavar="PYTHON", help="the interpreter of an environment with ray[tune] and torch")
    parser.add_argument("--rounds", type=int, default=3, help="the runs on each side (default: 3)")
    options = parser.parse_args()
    if options.rounds < 1 or (options.ray and options.group == "scale"):
        parser.error("--rounds must be above 0, and --ray goes only with overhead.")
    if obstacle := sandbox.obstacle():
        sys.exit(f"Cannot isolate the benchmark: {obstacle}.")

    def measure(launcher):
        with sandbox.started([*launcher, str(Path(__file__).resolve()), "--work", options.group]) as process:
            return dict(map(json.loads, compare.results(process)))

    launchers = [[sys.executable, "-m", "skate", "run"], *([[options.ray]] if options.ray else [])]
    compare.show(["Figure", "Skate", *(["Ray", "Advantage"] if options.ray else [])])
    for row in compare.rows([list(map(measure, launchers)) for _ in range(options.rounds)]):
        compare.show(row)


if __name__ == "__main__":
    work(sys.argv[2]) if sys.argv[1:2] == ["--work"] else main()
