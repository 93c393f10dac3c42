"""Measure Skate, and Ray in turn with it, and print a Markdown table. Keep the machine otherwise idle."""

import argparse
import compileall
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import sandbox
import skate

HERE = Path(__file__).resolve().parent
GROUPS = ("start", "calls", "graphs", "objects", "nodes")
LAUNCH, MEMORY = "Launch to first result, ms", "Idle memory, MiB"
SLOWEST_CALL = "Slowest call in a transfer, ms"
LOWER_IS_BETTER = (LAUNCH, MEMORY, SLOWEST_CALL)

Figures = dict[str, float]


def measure_start(launcher: list[str], cpus: int, seconds: float) -> Figures:
    # The first line comes once the sandbox is ready, so that making it is not timed.
    announce = ["sh", "-c", 'echo result launching; exec "$@"', "sh"]
    with sandbox.started([*announce, *launcher, str(HERE / "first_result.py"), str(cpus)]) as process:
        lines = results(process)
        next(lines)
        launched = time.perf_counter()
        next(lines)
        elapsed_s = time.perf_counter() - launched
        time.sleep(2 * seconds)  # both runtimes go on starting processes after the first result
        figures = {LAUNCH: 1000 * elapsed_s, MEMORY: memory_below(process.pid) / 2**20}
        process.communicate()
    return figures


def measure_nodes(launcher: list[str], cpus: int, seconds: float) -> Figures:
    with sandbox.started([*launcher, str(HERE / "two_nodes.py"), str(cpus), str(seconds), sys.executable]) as process:
        return dict(map(json.loads, results(process)))


def measure(group: str, launcher: list[str], cpus: int, seconds: float) -> Figures:
    if group == "start":
        return measure_start(launcher, cpus, seconds)
    if group == "nodes":
        return measure_nodes(launcher, cpus, seconds)
    with sandbox.started([*launcher, str(HERE / "workloads.py"), group, str(cpus), str(seconds)]) as process:
        return dict(map(json.loads, results(process)))


def results(process: subprocess.Popen[str]) -> Iterator[str]:
    """The lines that a workload marks as results. Ray prints others among them."""
    assert process.stdout is not None
    yield from (line.removeprefix("result ") for line in process.stdout if line.startswith("result "))
    if code := process.wait():
        sys.exit(f"The workload failed with exit code {code}. Its errors are above.")


def memory_below(pid: int) -> int:
    """The proportional set size of all descendants, which counts each shared page once."""
    total = 0
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


class PeakMemory(threading.Thread):
    """The most that a process and its descendants hold during the block, looked at once a second."""

    def __init__(self, pid: int) -> None:
        super().__init__()
        self._process, self._ended, self.most_bytes = psutil.Process(pid), threading.Event(), 0

    def __enter__(self) -> "PeakMemory":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        while not self._ended.is_set():
            self._ended.wait(1)
            size_bytes = self._process.memory_full_info().pss + memory_below(self._process.pid)
            self.most_bytes = max(self.most_bytes, size_bytes)


def rows(rounds: list[list[Figures]]) -> Iterator[list[str]]:
    """A round has Skate's figures, then perhaps Ray's. Ratios are taken within a round, because machines drift."""
    for name in rounds[0][0]:
        samples = [[figures[name] for figures in sides] for sides in rounds]
        row = [name, *(number(statistics.median(side)) for side in zip(*samples, strict=True))]
        if len(samples[0]) == 2:
            ratios = [theirs / ours if name in LOWER_IS_BETTER else ours / theirs for ours, theirs in samples]
            row.append(f"{statistics.median(ratios):.1f}x")
        yield row


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show(row: list[str]) -> None:
    print(f"| {row[0]:30} |", *(f"{cell:>9} |" for cell in row[1:]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--ray", metavar="PYTHON", help="the interpreter of an environment that has Ray and NumPy")
    parser.add_argument("--cpus", type=int, default=2, help="the CPUs of each cluster (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="the runs of each group on each side (default: 3)")
    parser.add_argument("--seconds", type=float, default=1, help="the length of a timing window (default: 1)")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}. Choose from {', '.join(GROUPS)}.")
    if min(options.cpus, options.rounds, options.seconds) <= 0:
        parser.error("--cpus, --rounds and --seconds must be above 0.")
    if options.ray and not shutil.which(options.ray):
        parser.error(f"--ray must name a Python interpreter, and {options.ray!r} cannot be run.")
    if obstacle := sandbox.obstacle():
        sys.exit(f"Cannot isolate the benchmark: {obstacle}.")

    # pip compiled Ray when it installed it. An editable Skate may have no bytecode, and would compile at each launch.
    for folder in skate.__path__:
        compileall.compile_dir(folder, quiet=2)

    launchers = [[sys.executable, "-m", "skate", "run"], *([[options.ray]] if options.ray else [])]
    header = ["Figure", "Skate", *(["Ray", "Advantage"] if options.ray else [])]
    show(header)
    show(["---", *["--:"] * (len(header) - 1)])
    for group in options.groups or GROUPS:
        rounds = [
            [measure(group, launcher, options.cpus, options.seconds) for launcher in launchers]
            for _ in range(options.rounds)
        ]
        for row in rows(rounds):
            show(row)


if __name__ == "__main__":
    main()
