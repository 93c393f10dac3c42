"""The benchmarks run to the end and do their sums right. Their timings are not judged here."""

import re

import psutil
import pytest

import compare
import sandbox
from support import is_gone, output_of, until


def test_the_sandbox_has_only_loopback_and_leaves_no_process(sandboxed):
    with sandbox.started(["sh", "-c", "sleep 1000 & echo $(ip -brief link show up | cut -d' ' -f1); wait"]) as process:
        assert process.stdout.readline() == "lo\n"
        inside = psutil.Process(process.pid).children(recursive=True)
    assert len(inside) == 3
    until(lambda: all(is_gone(child.pid) for child in inside))


def test_an_advantage_above_one_always_favours_skate():
    rounds = [[{"Tasks/s": 3000, compare.LAUNCH: 50}, {"Tasks/s": rate, compare.LAUNCH: 400}] for rate in (9, 300, 999)]
    assert list(compare.rows(rounds)) == [["Tasks/s", "3,000", "300", "10.0x"], [compare.LAUNCH, "50", "400", "8.0x"]]


@pytest.mark.parametrize(("groups", "count"), [("start calls graphs objects", 16), ("nodes", 9)])
def test_every_figure_is_measured(sandboxed, groups, count):
    table = output_of("benchmarks/compare.py", *f"{groups} --rounds 1 --seconds 0.001".split())
    assert len(re.findall(r"^\| .+ \| +[\d,.]+ \|$", table, re.MULTILINE)) == count


def test_the_scale_benchmark_runs_when_scaled_down():
    report = output_of(
        "benchmarks/scale.py", *["--tasks", "100", "1000", "--arguments", "50", "--objects", "200", "--actors", "3"]
    )
    assert re.search(r"\| +100 \|.*\| +1,000 \|.*50 ref arguments.*200 objects.*3 actors", report, re.DOTALL)
