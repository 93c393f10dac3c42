"""Remembers how large results were made, so that one whose node has died can be made again."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from skate._node.cluster.objects import SharedObjects
from skate._node.cluster.peers import Peers
from skate._node.tasks import Task, Tasks
from skate._wire import limits
from skate._wire.ids import node_of
from skate._wire.messages import Failure, Parcel, blob_in, refs_in

_OVERHEAD_BYTES = 1024


@dataclass
class Recipe:
    """It keeps no large input or actor alive. An input that has gone is made again from its own recipe."""

    task: Task
    small_inputs: dict[bytes, bytes]
    parents: list[Recipe]
    pins: list[bytes]
    size: int
    users: int = 1
    """Its result, while that lives, and the recipes that take it as an input."""
    losses: set[bytes] = field(default_factory=set)
    """The dead nodes that it has used a retry on. One death may need it many times, if many results came from it."""


class Lineage:
    def __init__(self, peers: Peers, objects: SharedObjects, tasks: Tasks) -> None:
        self._peers, self._objects, self._tasks = peers, objects, tasks
        self.recipes: OrderedDict[bytes, Recipe] = OrderedDict()
        self._bytes = 0

    def record(self, task: Task) -> None:
        """The task is about to give a large result."""
        objects = self._objects
        if (recipe := self.recipes.get(task.id)) is not None:
            recipe.task = task
        if recipe is not None or (entry := objects.entries.get(task.id)) is None or not task.may_retry():
            return
        ingredients = _ingredients(task)
        small = {id: value for id in ingredients if type(value := objects.stored(id)) is bytes}
        parents = [self.recipes[id] for id in ingredients if id in self.recipes]
        blob = blob_in(task.args)
        args = task.args.data if isinstance(task.args, Parcel) else task.args
        size = _OVERHEAD_BYTES + sum(map(len, small.values())) + (len(args) if type(args) is bytes else sum(args.sizes))  # type: ignore[union-attr]
        if size > limits.LINEAGE_BYTES // 4:
            return
        recipe = self.recipes[task.id] = Recipe(task, small, parents, [task.source, *([blob.id] if blob else [])], size)
        objects.pin(recipe.pins)
        for parent in parents:
            parent.users += 1
        entry.on_free = partial(self._release, recipe)
        self._bytes += size
        while self._bytes > limits.LINEAGE_BYTES:
            self._forget([next(iter(self.recipes.values()))])

    def _release(self, recipe: Recipe) -> None:
        recipe.users -= 1
        if not recipe.users:
            self._forget([recipe])

    def _forget(self, work: list[Recipe]) -> None:
        for recipe in work:
            if self.recipes.get(recipe.task.id) is recipe:
                del self.recipes[recipe.task.id]
                self._bytes -= recipe.size
                self._objects.unpin(recipe.pins)
                for parent in recipe.parents:
                    parent.users -= 1
                    if not parent.users:
                        work.append(parent)
                recipe.parents, recipe.small_inputs = [], {}

    def rebuild(self, id: bytes, node: bytes) -> None:
        self._objects.finalizers.append(partial(self._rebuild, id, node))  # later, since losses come in long chains

    def _rebuild(self, id: bytes, node: bytes) -> None:
        objects = self._objects
        entry, recipe = objects.entries.get(id), self.recipes.get(id)
        if entry is None or entry.payload is not None or id in self._tasks.unfinished:
            return
        if recipe is None or not self._can_follow(recipe, node):
            text = (
                f"The object {id.hex()} was lost along with the node {node.hex()}, and cannot be made again. Only the "
                "single result of a task with retries left can be, and only while its arguments exist or can be too."
            )
            objects.resolve(id, Failure("ObjectLostError", text, on_purpose=True), entry.job)
            return
        gone = [input for input in _ingredients(recipe.task) if input not in objects.entries]
        for input in gone:
            self._revive(input, recipe, node)
        retries_used = recipe.task.retries_used + (node not in recipe.losses)
        recipe.losses.add(node)
        afresh = {"submitted": 0.0, "fetching": 0.0, "ready": 0.0, "is_recorded": False, "missing": 0}
        self._tasks.enter(replace(recipe.task, parent=None, children=None, retries_used=retries_used, **afresh))
        objects.unpin(gone)

    def _can_follow(self, recipe: Recipe, node: bytes) -> bool:
        sources = (self._objects.entries, recipe.small_inputs, self.recipes, self._tasks.unfinished)
        own = (id for id in _ingredients(recipe.task) if node_of(id) == self._peers.id)
        has_all = all(any(id in source for source in sources) for id in own)
        return has_all and (node in recipe.losses or recipe.task.may_retry())

    def _revive(self, id: bytes, user: Recipe, node: bytes) -> None:
        objects, job = self._objects, user.task.caller.job
        is_own = node_of(id) == self._peers.id
        if is_own:
            objects.create_pinned(id, job)
        else:
            objects.borrow(id)
        if id in user.small_inputs:
            objects.resolve(id, user.small_inputs[id], job)
        elif is_own:
            if (recipe := self.recipes.get(id)) is not None:
                recipe.users += 1
                objects.entries[id].on_free = partial(self._release, recipe)
            self.rebuild(id, node)


def _ingredients(task: Task) -> list[bytes]:
    """The objects that it was given, as arguments or inside them."""
    blob = blob_in(task.args)
    return [id for id in dict.fromkeys((*task.inputs, *refs_in(task.args))) if blob is None or id != blob.id]
