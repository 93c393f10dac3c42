"""Says why something has not finished, by following what it waits for to the root."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from skate._engine import GroupInfo
from skate._observe import tables
from skate._observe.observer import Observer, from_hex, observing
from skate._refs import ObjectRef, ObjectRefGenerator
from skate._wire.messages import Amounts, Wait
from skate._wire.obstacles import Holding, Obstacle, with_holders
from skate.actor import ActorHandle
from skate.util.placement_group import PlacementGroup

_MOST_ROUNDS, _MOST_ASKED = 2000, 5000
_ENDS_TOLD = 3
_UNFINISHED = [("state", "!=", "FINISHED"), ("state", "!=", "FAILED")]


class Explanation(NamedTuple):
    id: str
    text: str
    is_deadlock: bool


def explain(subject: Any = None) -> str:
    """Say why a ref, a generator, an actor or a placement group is not ready. An id from `util.state` will do too.

    Without a subject, explain what the cluster's programs are waiting for.
    """
    ids = [] if subject is None else [_id_of(subject)]
    with observing() as observer:
        return "\n".join(one.text for one in explanations(observer, ids)) or "Nothing is waiting."


def _id_of(subject: Any) -> bytes:
    if isinstance(subject, ObjectRefGenerator):
        subject = subject.completed()
    if isinstance(subject, ObjectRef):
        return subject._id
    if isinstance(subject, ActorHandle):
        return from_hex(subject._actor_id.hex())
    if isinstance(subject, PlacementGroup):
        return from_hex(subject.id.hex())
    if isinstance(subject, str):
        return from_hex(subject)
    raise TypeError(f"explain() takes one ref, generator, actor, placement group or id, not {subject!r:.100}.")


def explanations(observer: Observer, ids: Sequence[bytes] = (), most: int = 10) -> list[Explanation]:
    """Without ids: deadlocks, what drivers wait for, and the oldest waiting task of each name and state."""
    graph = _Graph(observer)
    chosen = list(ids) or graph.of_interest(most)
    graph.explore(chosen)
    if stuck := graph.deadlocked():  # its parts were seen at different moments, so it must be seen twice
        graph = _Graph(observer)
        graph.explore(chosen)
        stuck &= graph.deadlocked()
    found, told = [], set[bytes]()
    for id in sorted(chosen, key=lambda id: id not in stuck):
        if ids or (id not in told and graph.is_worth_telling(id)):
            told.update(chain := graph.chain(id, stuck))
            found.append(Explanation(id.hex(), graph.tell(chain, id in stuck), id in stuck))
    return found[:most]


class _Graph:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.obstacles: dict[bytes, Obstacle] = {}
        self._waits: dict[bytes, Wait] = {}
        self._holdings: dict[Amounts, list[Holding]] = {}
        self._drivers: list[Wait] = []
        for process in observer.processes():
            for wait in reversed(process["waits"]):
                if process["is_driver"]:
                    self._drivers.append(wait)
                elif wait.task is not None:
                    self._waits[wait.task] = wait

    def of_interest(self, most: int) -> list[bytes]:
        rows = tables.listing(self._observer, "tasks", _UNFINISHED, 100 * most).rows
        oldest = {(row["name"], row["state"]): from_hex(row["task_id"]) for row in reversed(rows)}
        groups = [group.id for group in self._observer.groups() if group.state == "PENDING"]
        wanted = [*(wait.ids[0] for wait in self._drivers), *reversed(oldest.values()), *groups]
        return list(dict.fromkeys(wanted))[: 3 * most]

    def is_worth_telling(self, id: bytes) -> bool:
        """A task that is simply running is no news, unless a driver is blocked on it."""
        is_awaited = any(id in wait.ids and (wait.needs_all or wait.is_patient) for wait in self._drivers)
        return not self.obstacles[id].is_settled and (is_awaited or not self.obstacles[id].running)

    def explore(self, wanted: list[bytes]) -> None:
        for _ in range(_MOST_ROUNDS):
            if not wanted:
                return
            found: dict[bytes, Obstacle] = {}
            for report in self._observer.reports("obstacles", ids=wanted).values():
                for id, obstacle in msgspec.convert(report, dict[bytes, Obstacle]).items():
                    if id not in found or found[id].is_settled:
                        found[id] = self._with_holders(self._with_wait(obstacle))
            groups = {} if len(found) == len(wanted) else {group.id: group for group in self._observer.groups()}
            for id in wanted:
                self.obstacles[id] = self._of_group(groups[id]) if id in groups else found.get(id) or self._of_past(id)
            blockers = (
                self.obstacles[id].blockers[: 1 if len(self.obstacles) > _MOST_ASKED else None] for id in wanted
            )
            wanted = [id for id in dict.fromkeys(itertools.chain(*blockers)) if id not in self.obstacles]

    def _with_holders(self, obstacle: Obstacle) -> Obstacle:
        if (wanted := obstacle.wanted) is None:
            return obstacle
        if wanted not in self._holdings:
            reports = self._observer.reports("holding", wanted=wanted).values()
            self._holdings[wanted] = msgspec.convert(list(reports), list[Holding])
        return with_holders(obstacle, self._holdings[wanted])

    def _with_wait(self, obstacle: Obstacle) -> Obstacle:
        if (wait := self._waits.get(obstacle.running or b"")) is None:
            return obstacle
        several = f"{'' if wait.needs_all else 'some of '}{wait.count:,} objects, among them " * (wait.count > 1)
        has_way_out = not wait.is_patient or (not wait.needs_all and wait.count > len(wait.ids))
        link = f" and is waiting for {several}"
        return Obstacle(obstacle.subject, obstacle.reason, link, wait.ids, wait.needs_all, has_way_out)

    def _of_group(self, group: GroupInfo) -> Obstacle:
        subject = f"the placement group {group.name or group.id.hex()}"
        if group.state in ("CREATED", "REMOVED"):
            return Obstacle(subject, "is placed" if group.state == "CREATED" else "has been removed", is_settled=True)
        names = {name for bundle in group.bundles for name in bundle}
        nodes = [node for node in self._observer.nodes() if node.alive]
        free = [{name: node.available.get(name, 0) for name in names} for node in nodes]
        actors = tables.listing(self._observer, "actors", [("state", "=", "ALIVE")], 1000).rows
        holders = [f"the actor {row['class_name']}" for row in actors if names & row["required_resources"].keys()]
        holders += [f"the placement group {one.name or one.id.hex()}" for one in self._observer.groups() if one.nodes]
        held = f". Resources are held by {', '.join(list(dict.fromkeys(holders))[:8])}" if holders else ""
        needs = f"needs {_amounts(group.bundles)} at once ({group.strategy})"
        return Obstacle(subject, f"{needs}, and the nodes have {_amounts(free)} free{held}")

    def _of_past(self, id: bytes) -> Obstacle:
        if len(self.obstacles) < 50:  # since each takes a search
            if actor := tables.find(self._observer, "actors", id.hex()):
                return Obstacle(f"the actor {actor['class_name']}", f"is {actor['state'].lower()}", is_settled=True)
            if task := tables.find(self._observer, "tasks", id.hex()):
                error = task["error_message"] and task["error_message"].strip().splitlines()[-1]
                return Obstacle(
                    f"{task['name']}()", f"has failed: {error}" if error else "has finished", is_settled=True
                )
        return Obstacle(id.hex(), "is not known to the cluster. It may have ended long ago", is_settled=True)

    def deadlocked(self) -> set[bytes]:
        """What remains once all that could end, if only in the long run, has been taken away."""
        stuck = {id for id, obstacle in self.obstacles.items() if obstacle.blockers and not obstacle.has_way_out}
        while free := {
            id
            for id in stuck
            if not (any if self.obstacles[id].needs_all else all)(one in stuck for one in self.obstacles[id].blockers)
        }:
            stuck -= free
        return stuck

    def chain(self, id: bytes, stuck: set[bytes]) -> list[bytes]:
        """It ends at a root, or with an id that it has already."""
        chain, seen = [id], {id}
        while open_ones := [
            one
            for one in self.obstacles[chain[-1]].blockers
            if one in self.obstacles and not self.obstacles[one].is_settled
        ]:
            chain.append(following := max(open_ones, key=stuck.__contains__))
            if following in seen:
                break
            seen.add(following)
        return chain

    def tell(self, chain: list[bytes], is_deadlock: bool) -> str:
        *links, last = (self.obstacles[id] for id in chain)
        parts = [f" {link.reason}{link.link}" for link in links]
        subjects = [one.subject for one in (*links, last)]
        clauses = [
            subject + (", which" if at else "") + part
            for at, (subject, part) in enumerate(zip(subjects, parts, strict=False))
        ]
        if len(clauses) > 2 * _ENDS_TOLD + 1:
            clauses[_ENDS_TOLD:-_ENDS_TOLD] = [f"a chain of {len(clauses) - 2 * _ENDS_TOLD:,} more that leads to "]
        is_circle = chain[-1] in chain[:-1]
        ending = f"{last.subject} again" if is_circle else f"{last.subject}{', which' if links else ''} {last.reason}"
        text = "".join([*clauses, ending]).rstrip(".") + "."
        text = text[0].upper() + text[1:] if text.startswith("the ") else text
        return f"Deadlock: {text}" if is_deadlock else text


def _amounts(bundles: list[dict[str, float]]) -> str:
    shown = ("{" + ", ".join(f"{name}: {amount:g}" for name, amount in bundle.items()) + "}" for bundle in bundles[:8])
    return ", ".join(shown) + (f" and {len(bundles) - 8:,} more" if len(bundles) > 8 else "")
