"""Train one model on two ranks with Skate, torchrun and Ray, and print a Markdown table. Keep the machine idle."""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sandbox

RANKS = 2
WIDTHS = (256, 1024, 1024, 10)
BATCH = 64


def steps_per_second(wrap: Callable[[Any], Any], steps: int) -> float:
    import torch

    torch.manual_seed(0)
    layers = [(torch.nn.Linear(*WIDTHS[n : n + 2]), torch.nn.ReLU()) for n in range(len(WIDTHS) - 1)]
    model = wrap(torch.nn.Sequential(*sum(layers, ())[:-1]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(torch.distributed.get_rank())
    x, y = torch.randn(BATCH, WIDTHS[0]), torch.randint(WIDTHS[-1], (BATCH,))
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    rate = steps / (time.perf_counter() - began)
    sums = [None] * RANKS
    torch.distributed.all_gather_object(sums, sum(parameter.sum().item() for parameter in model.parameters()))
    assert (len(set(sums)) == 1) == hasattr(model, "module"), "ranks agree exactly when they average"
    return rate


def with_a_trainer(steps: int, output: Path) -> None:
    """The same Ray program for Skate and for Ray."""
    import ray.train.torch

    def loop() -> None:
        rate = steps_per_second(ray.train.torch.prepare_model, steps)
        if ray.train.get_context().get_world_rank() == 0:
            output.write_text(json.dumps(rate))

    ray.init(num_cpus=RANKS, include_dashboard=False)
    scaling, run = ray.train.ScalingConfig(num_workers=RANKS), ray.train.RunConfig(storage_path=str(output.parent))
    ray.train.torch.TorchTrainer(loop, scaling_config=scaling, run_config=run).fit()


def under_torchrun(steps: int, output: Path, averages: bool) -> None:
    import torch

    torch.distributed.init_process_group("gloo")
    rate = steps_per_second(torch.nn.parallel.DistributedDataParallel if averages else lambda model: model, steps)
    if torch.distributed.get_rank() == 0:
        output.write_text(json.dumps(rate))
    torch.distributed.destroy_process_group()
    os._exit(0)  # since a Gloo thread that frees its last tensor while Python is finalising aborts the process


def measure(launcher: list[str], role: str, steps: int) -> tuple[float, float]:
    """The steps a second, and the seconds from launch to exit."""
    with tempfile.TemporaryDirectory() as folder:
        output, began = Path(folder, "rate"), time.perf_counter()
        arguments = [__file__, f"--role={role}", f"--steps={steps}", f"--output={output}"]
        with sandbox.started(["sh", "-c", 'exec "$@" 2>&1', "sh", *launcher, *arguments]) as process:
            printed = process.communicate()[0]
        if process.returncode:
            sys.exit(f"{printed}\n{' '.join(launcher)} failed.")
        return json.loads(output.read_text()), time.perf_counter() - began


def compare(ray_python: str | None, rounds: int, steps: int) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    sides = {
        "Skate": ([sys.executable, "-m", "skate", "run"], "trainer"),
        "torchrun": (torchrun, "ddp"),
        **({"Ray": ([ray_python], "trainer")} if ray_python else {}),
        "torchrun, with no averaging": (torchrun, "apart"),
    }
    runs = [{name: measure(*side, steps) for name, side in sides.items()} for _ in range(rounds)]
    print("| | Steps a second | Skate's advantage | Launch to exit, s | Skate's advantage |\n|---|--:|--:|--:|--:|")
    for name in sides:
        figures = [(*run[name], run["Skate"][0] / run[name][0], run[name][1] / run["Skate"][1]) for run in runs]
        rate, seconds, faster, sooner = map(statistics.median, zip(*figures, strict=True))
        print(f"| {name} | {rate:.0f} | {faster:.2f}x | {seconds:.1f} | {sooner:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", metavar="PYTHON", help="the interpreter of an environment with ray[train] and torch")
    parser.add_argument("--rounds", type=int, default=3, help="the runs of each side (default: 3)")
    parser.add_argument("--steps", type=int, default=300, help="the steps of each run (default: 300)")
    parser.add_argument("--role", choices=("trainer", "ddp", "apart"), help=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1.")
    if options.ray and not shutil.which(options.ray):
        parser.error(f"--ray must name a Python interpreter, and {options.ray!r} cannot be run.")
    if options.role == "trainer":
        with_a_trainer(options.steps, options.output)
    elif options.role:
        under_torchrun(options.steps, options.output, averages=options.role == "ddp")
    else:
        if obstacle := sandbox.obstacle():
            sys.exit(f"Cannot isolate the benchmark: {obstacle}.")
        compare(options.ray, options.rounds, options.steps)


if __name__ == "__main__":
    main()
