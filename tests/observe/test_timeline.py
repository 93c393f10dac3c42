"""The trace, and its reading."""

import itertools
import json
import time

import numpy as np

import skate
from skate._observe.timeline import Run, Timeline, reading
from skate.util import state
from support import until

SKEW_US = 1000  # a node's times are converted from its monotonic clock


def test_stages_are_apart_and_in_order(anywhere, tmp_path, capsys):
    @skate.remote
    def make():
        until((tmp_path / "open").exists)
        return 1

    @skate.remote
    def use(ready, large):
        return large.sum()

    began_us = time.time() * 1e6
    ref = use.remote(make.remote(), skate.put(np.ones(2**20)))
    until(lambda: state.get_task(ref.hex()))
    opened_us = time.time() * 1e6
    (tmp_path / "open").touch()
    skate.get(ref)
    skate.timeline(tmp_path / "trace.json")
    assert "2 tasks in" in capsys.readouterr().err
    events = json.loads((tmp_path / "trace.json").read_text())
    own = [event for event in events if event.get("args", {}).get("task_id") == ref.hex()]
    copying = ["copying arguments"] * (len(skate.nodes()) > 1)
    expected = ["waiting for arguments", *copying, "queued", "fetching arguments", "use"]
    assert [event["name"] for event in own] == expected
    submitted, *later = times = [event["ts"] for event in own]
    assert times == sorted(times)
    assert began_us - SKEW_US < submitted < opened_us + SKEW_US
    assert opened_us - SKEW_US < later[0] <= later[-1] < time.time() * 1e6 + SKEW_US
    assert sum(event["ph"] == "b" for event in events) == sum(event["ph"] == "e" for event in events)


def test_slices_of_one_thread_never_overlap(cluster):
    @skate.remote(max_concurrency=4)
    class Sleeper:
        def sleep(self, seconds):
            time.sleep(seconds)

    sleeper = Sleeper.remote()
    skate.get([sleeper.sleep.remote(n % 5 / 100) for n in range(40)])
    slices = sorted((event["tid"], event["ts"], event["dur"]) for event in skate.timeline() if event["ph"] == "X")
    assert len({tid for tid, _, _ in slices}) > 1
    assert all(one[0] != two[0] or one[1] + one[2] <= two[1] for one, two in itertools.pairwise(slices))


def test_the_reading_finds_idle_cpus_stragglers_and_tiny_tasks():
    def run(name, pid, began, seconds):
        return Run("n", f"{name}{began:g}", name, "job", pid, False, "FINISHED", 0, 0, 0, began, began, began + seconds)

    runs = (
        [run("fit", 1, n, 1) for n in range(5)]
        + [run("fit", 1, 5, 5)]
        + [run("add", 2, 6 + n / 1000, 1e-5) for n in range(200)]
    )
    assert reading(Timeline(runs, 4, 3)) == [
        "206 tasks in 10 s kept 1.0 workers busy on average, which is 25% of 4 CPUs. 3 older ones have been dropped.",
        "The median task queued for 6.1 s.",
        "Straggler: a call of fit() took 5 s, and its median is 1 s (task fit5).",
        "Too small: 200 calls of add() took 10 µs each, less than sending one costs. Group them, as skate.map does.",
    ]
