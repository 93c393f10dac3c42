"""Users' own figures, read back with Prometheus' parser."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

import skate
from skate._observe.observer import observing
from skate._observe.prometheus import exposition
from skate._wire import limits
from skate.util.metrics import Counter, Gauge, Histogram
from support import until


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
