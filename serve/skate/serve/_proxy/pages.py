"""The paths that the proxy answers itself."""

from __future__ import annotations

import asyncio
import itertools
import json
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from skate.serve._loops import as_coroutine
from skate.serve._metrics import LATENCY_BOUNDS_S, ReplicaMetrics, Tally
from skate.serve._proxy.gateway import Gateway
from skate.serve._records import Key

Page = tuple[int, str, str]

_TEXT = "text/plain; charset=utf-8"
_REPLICA_PATIENCE_S = 1.0


async def _health(gateway: Gateway) -> Page:
    return (503, _TEXT, "This node is draining.") if gateway.is_draining else (200, _TEXT, "success")


async def _routes(gateway: Gateway) -> Page:
    routes = gateway.client.snapshot.table.routes
    return 200, "application/json", json.dumps({prefix: app for prefix, (app, _) in routes.items()})


async def _metrics(gateway: Gateway) -> Page:
    """Of this node's proxy and replicas, so that sums over all nodes count each request once."""
    client = gateway.client
    addresses = [address for target in client.snapshot.table.targets.values() for address in target.replicas]
    actors = [client.snapshot.actors[address.replica] for address in addresses if address.node_id == client.node_id]
    asking = [asyncio.create_task(as_coroutine(actor.metrics.remote())) for actor in actors]
    if asking:
        await asyncio.wait(asking, timeout=_REPLICA_PATIENCE_S)
    replicas = [task.result() for task in asking if not task.cancel() and not task.exception()]
    registry = CollectorRegistry()
    registry.register(_Metrics(gateway, replicas))
    return 200, "text/plain; version=0.0.4; charset=utf-8", generate_latest(registry).decode()


PAGES = {b"/-/healthz": _health, b"/-/routes": _routes, b"/-/metrics": _metrics}


class _Metrics(Collector):
    def __init__(self, gateway: Gateway, replicas: list[ReplicaMetrics]) -> None:
        self._gateway, self._replicas = gateway, replicas

    def collect(self) -> Iterator[Metric]:
        client, replicas = self._gateway.client, self._replicas
        by_app: dict[tuple[str, ...], Tally] = {(app,): tally for app, tally in self._gateway.tallies.items()}
        yield from _tallied("skate_serve_http", "HTTP requests", ["application"], "status", by_app)
        by_replica: dict[tuple[str, ...], Tally] = {(*one.key, one.replica): one.tally for one in replicas}
        labels = ["application", "deployment", "replica"]
        yield from _tallied("skate_serve_replica", "requests of a replica", labels, "outcome", by_replica)
        queued = Counter({key: len(router.queue) for key, router in client.routers.items()})
        ongoing: Counter[Key] = Counter()
        for replica in replicas:
            queued.update(replica.queued)
            ongoing[replica.key] += replica.ongoing
        yield _gauge("skate_serve_queued_requests", "Requests that wait for a replica.", queued)
        yield _gauge("skate_serve_ongoing_requests", "Requests that replicas have.", ongoing)
        yield _gauge("skate_serve_replicas", "Replicas that answered.", Counter(replica.key for replica in replicas))


def _tallied(
    name: str, what: str, labels: list[str], outcome_label: str, tallies: dict[tuple[str, ...], Tally]
) -> Iterator[Metric]:
    counter = CounterMetricFamily(f"{name}_requests", f"Finished {what}.", labels=[*labels, outcome_label])
    latency = HistogramMetricFamily(f"{name}_latency_seconds", f"The duration of {what}.", labels=labels)
    for values, tally in tallies.items():
        for outcome, count in tally.outcomes.items():
            counter.add_metric([*values, str(outcome)], count)
        bounds = [*map(str, LATENCY_BOUNDS_S), "+Inf"]
        latency.add_metric(values, list(zip(bounds, itertools.accumulate(tally.buckets), strict=True)), tally.total_s)
    yield from (counter, latency)


def _gauge(name: str, meaning: str, counts: Counter[Key]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=["application", "deployment"])
    for key, count in counts.items():
        gauge.add_metric(key, count)
    return gauge
