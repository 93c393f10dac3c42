"""Answers observers. A question goes to every node, and each makes its report a slice at a time between its turns."""

from __future__ import annotations

import inspect
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from skate._node.clients import Outbox
from skate._node.loop import Link, Loop
from skate._node.observing import host, objects, obstacles, work
from skate._node.observing.probes import Probes
from skate._node.observing.view import Report, View
from skate._wire import messages as m
from skate._wire import peers as p

Answer = Callable[[Any], None]

_PATIENCE_S = 60.0
"""A node that is dead is given up as soon as it is declared so."""


@dataclass
class _Round:
    answer: Answer
    awaited: set[bytes]
    deadline: float
    reports: dict[bytes, Any] = field(default_factory=dict)


class Observers:
    def __init__(self, view: View, loop: Loop, ask: Callable[[m.Question, Answer], None]) -> None:
        self._view, self._loop, self._ask = view, loop, ask
        self.probes = Probes(view)
        self._rounds: dict[int, _Round] = {}
        self._numbers = count(1)
        self._topics: dict[str, Callable[..., Any]] = {
            report.__name__: partial(report, view)
            for report in (
                *(work.tasks, work.task_counts, work.attempts, work.actors, work.workers, work.drivers),
                *(objects.objects, objects.spans, objects.holders, objects.makers),
                *(host.vitals, host.meters, host.logs, host.log, host.outputs, host.delete_outputs),
                *(obstacles.obstacles, obstacles.holding),
            )
        }
        self._topics["processes"] = self.probes.processes

    def add(self, link: Link) -> None:
        link.listen(m.Observe, partial(self._on_requests, link), lambda: None)

    def _on_requests(self, link: Link, requests: list[m.Observe]) -> None:
        for request in requests:
            answer = partial(_reply, link, request.number)
            if isinstance(request.question, m.Inspect):
                self._begin_round(request.question, answer)
            else:
                self._ask(request.question, answer)

    def _living(self) -> set[bytes]:
        return {self._view.id} if (cluster := self._view.cluster) is None else set(cluster.peers.members)

    def _begin_round(self, question: m.Inspect, answer: Answer) -> None:
        number, nodes = next(self._numbers), self._living() if question.node is None else {question.node}
        self._rounds[number] = _Round(answer, set(nodes), time.monotonic() + _PATIENCE_S)
        for node in nodes:
            if node == self._view.id:
                self._report(question, lambda *outcome: self.on_inspected(self._view.id, p.Inspected(number, *outcome)))
            elif cluster := self._view.cluster:
                cluster.peers.get(node).put(p.Inspecting(number, question))

    def on_inspecting(self, peer: Outbox, request: p.Inspecting) -> None:
        self._report(request.inspect, lambda *outcome: peer.put(p.Inspected(request.number, *outcome)))

    def on_inspected(self, node: bytes, inspected: p.Inspected) -> None:
        if (round := self._rounds.get(inspected.number)) is not None:
            round.awaited.discard(node)
            round.reports[node] = inspected.report
            if inspected.failure or not round.awaited:
                self._rounds.pop(inspected.number).answer(inspected.failure or round.reports)

    def tick(self, now: float) -> None:
        for number, round in list(self._rounds.items()):
            if now > round.deadline or round.awaited.isdisjoint(self._living()):
                self._rounds.pop(number).answer(dict.fromkeys(round.awaited) | round.reports)

    def _report(self, question: m.Inspect, then: Callable[[Any, m.Failure | None], None]) -> None:
        def steps() -> Report:
            made = self._topics[question.topic](**question.arguments)
            return (yield from made) if inspect.isgenerator(made) else made

        report = steps()

        def step(value: Any = None, error: Exception | None = None) -> None:
            try:
                wanted = report.throw(error) if error else report.send(value)
            except StopIteration as stop:
                then(stop.value, None)
            except (OSError, ValueError) as refusal:
                then(None, m.Failure("ValueError", str(refusal)))
            except Exception:  # a fault here must not cost the node
                then(None, m.Failure("RaySystemError", traceback.format_exc()))
            else:
                if wanted is None:
                    self._loop.call_soon(step)
                else:
                    threading.Thread(target=aside, args=(wanted,), name="skate-observing", daemon=True).start()

        def aside(function: Callable[[], Any]) -> None:
            try:
                self._loop.call_soon(partial(step, function()))
            except Exception as error:
                self._loop.call_soon(partial(step, None, error))

        self._loop.call_soon(step)


def _reply(link: Link, number: int, answer: object) -> None:
    link.put(m.Reply.of(number, answer))
