"""Measure this checkout's task throughput as a share of a git revision's, finely enough to show a few percent.

Both clusters stay up and take short turns, so that the machine's slow drift falls on each alike.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BATCH, TURN_BATCHES, WARM_UP_TURNS = 2000, 5, 6


def work():
    """Take a turn for each line of input, and answer with its seconds."""
    import skate

    skate.init("local", num_cpus=2)
    nothing = skate.remote(lambda: None)
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range(TURN_BATCHES):
            assert skate.get([nothing.remote() for _ in range(BATCH)]) == [None] * BATCH
        print(time.perf_counter() - began, flush=True)


def start(checkout):
    environment = os.environ | {"PYTHONPATH": str(Path(checkout, "core"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, __file__, "--work"], env=environment, text=True, **pipes)


def turn(driver):
    print(file=driver.stdin, flush=True)
    return float(driver.stdout.readline())


def share(other, pairs):
    with contextlib.ExitStack() as stack:
        ours, theirs = (stack.enter_context(start(checkout)) for checkout in (ROOT, other))
        ratios = []
        for number in range(WARM_UP_TURNS + pairs):
            seconds = {driver: turn(driver) for driver in [ours, theirs][:: 1 if number % 2 else -1]}
            ratios.append(seconds[theirs] / seconds[ours])
        return statistics.median(ratios[WARM_UP_TURNS:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="such as HEAD~1. With a clean checkout, HEAD shows the noise.")
    parser.add_argument("--rounds", type=int, default=9, help="the new clusters of each side (default: 9)")
    parser.add_argument("--pairs", type=int, default=20, help="the turns of each side in a round (default: 20)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", options.revision, "core"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        shares = sorted(share(other, options.pairs) for _ in range(options.rounds))
    print(f"{statistics.median(shares):.3f} of {options.revision}. Rounds gave {shares[0]:.3f} to {shares[-1]:.3f}.")


if __name__ == "__main__":
    work() if sys.argv[1:] == ["--work"] else main()
