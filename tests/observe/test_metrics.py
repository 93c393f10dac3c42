"""Users' own figures, read back with Prometheus' parser."""

import os
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

import skate
from skate._observe.observer import observing
from skate._observe.prometheus import exposition
from skate._wire import limits
from skate.util.metrics import Counter, Gauge, Histogram
from support import is_gone, until


def scrape(name, /, **labels):
    with observing() as observer:
        samples = (
            sample for family in text_string_to_metric_families(exposition(observer)) for sample in family.samples
        )
        return [one.value for one in samples if one.name == name and labels.items() <= one.labels.items()]


def test_figures_add_up_over_processes_and_outlive_them(anywhere):
    odd = 'a "b" \\n\n'
    rows = Counter("rows", f"Rows of {odd}", ("table",)).set_default_tags({"table": odd})
    sizes = Histogram("size", boundaries=[1, 10])

    @skate.remote(max_calls=1)
    def work(size):
        for _ in range(1000):
            rows.inc(0.5)
        sizes.observe(size)

    skate.get([work.remote(size) for size in (1, 5, 50)])
    assert scrape("rows_total", table=odd) == [1500]
    assert (scrape("size_bucket"), scrape("size_sum"), scrape("size_count")) == ([1, 2, 3], [56], [3])
    for value in (3, float("inf")):
        Gauge("depth").set(value)
        until(lambda value=value: scrape("depth") == [value])
    assert scrape("skate_tasks_ended_total", name="work", state="FINISHED") == [3]
    assert sum(scrape("skate_resources", name="CPU")) == 2


def test_each_process_has_its_own_gauge_and_an_actors_ends_with_it(cluster):
    @skate.remote
    class Queue:
        def hold(self, depth):
            Gauge("depth").set(depth)
            return skate.get_runtime_context().get_worker_id()

    queues = [Queue.remote(), Queue.remote()]
    ids = skate.get([queue.hold.remote(depth) for queue, depth in zip(queues, (100, 1), strict=True)])
    assert [scrape("depth", WorkerId=id) for id in ids] == [[100], [1]]
    for queue, left in zip(queues, ([1], []), strict=True):
        skate.kill(queue)
        until(lambda left=left: scrape("depth") == left)
    for done in (1, 2):  # the last that a task has set outlives its worker, and those before it do not
        pid = skate.get(skate.remote(max_calls=1)(lambda n: (Gauge("done").set(n), os.getpid())[1]).remote(done))
        until(lambda pid=pid, done=done: is_gone(pid) and scrape("done") == [done])


def test_no_series_is_given_twice_however_its_metric_was_declared(cluster):
    Counter("rows", "", ("a", "b")).inc(1, {"a": "x", "b": ""})
    Counter("rows", "Rows read", ("b", "a")).inc(10, {"a": "x", "b": ""})
    Counter("rows_total", "Other words", ("a",)).inc(100, {"a": "x"})
    for about, level in [("One", 1), ("Two", 2), ("One", 3)]:
        Gauge("level", about).set(level)
    Histogram("size", boundaries=[1]).observe(1)
    Histogram("size", boundaries=[1, 2]).observe(2)
    Gauge("size_count").set(7)
    Histogram("loss", boundaries=[1]).observe(float("nan"))
    until(lambda: scrape("loss_bucket") == [0, 1])
    assert (scrape("rows_total"), scrape("level"), scrape("gauge:size_count")) == ([111], [3], [7])
    with observing() as observer:
        text = exposition(observer)
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))
    assert "# HELP rows_total Rows read\n" in text
    assert sorted(re.findall(r"^histogram_\w+:size_sum.* (.*)", text, re.MULTILINE)) == ["1.0", "2.0"]


def test_series_past_the_limit_are_dropped_and_counted(cluster):
    users = Counter("users", tag_keys=("id",))
    for n in range(limits.METRIC_SERIES + 5):
        users.inc(tags={"id": str(n)})
    until(lambda: scrape("skate_metric_updates_dropped_total") == [5])


@pytest.mark.conformance
def test_every_engine_takes_them(cluster):
    def record():
        Counter("calls", tag_keys=("kind",)).inc(2, {"kind": "x"})
        Histogram("seconds", boundaries=[1]).observe(3)
        return Gauge("depth").set(1)

    assert skate.get(skate.remote(record).remote()) is record() is None


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Counter("two words"), "letters, digits"),
        (lambda: Counter("skate_tasks"), "skate_"),
        (lambda: Counter("a", tag_keys="model"), "tuple of strings"),
        (lambda: Counter("a", tag_keys=("node",)), "not node"),
        (lambda: Counter("a").inc(-1), "more than 0"),
        (lambda: Counter("a").inc("1"), "takes a number"),
        (lambda: Gauge("a", tag_keys=("b",)).set(1), "needs a value for the tag 'b'"),
        (lambda: Gauge("a").set(1, {"b": "c"}), "no tag 'b'"),
        (lambda: Gauge("a", tag_keys=("b",)).set(1, {"b": 2}), "must be a string"),
        (lambda: Histogram("a", boundaries=[2, 1]), "rising"),
        (lambda: Histogram("a"), "rising"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.gpu
def test_a_gpus_memory_is_reported(start):
    @skate.remote(num_gpus=1)
    class Holder:
        def __init__(self):
            import torch

            self.held = torch.empty(2**30, dtype=torch.uint8, device="cuda")

    start(num_gpus=1)
    skate.get((holder := Holder.remote()).__ray_ready__.remote())
    until(lambda: sum(scrape("skate_gpu_memory_used_bytes")) > 2**30)
    assert 0 <= scrape("skate_gpu_busy_ratio")[0] <= 1
    skate.kill(holder)
