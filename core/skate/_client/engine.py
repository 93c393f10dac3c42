"""Skate's own engine, as drivers and workers share it."""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import socket
import sys
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from skate._client import specs
from skate._client.cluster import ClusterCalls
from skate._client.environments import Environments
from skate._client.ledger import Ledger
from skate._client.link import Link
from skate._client.meters import Meters
from skate._client.payloads import Kept, Payloads
from skate._client.store import Store
from skate._client.streams import ClientStream
from skate._client.waiting import Ref, Waiting
from skate._definitions import Code, Interface, Routine, load_interface
from skate._engine import Args, Context, Kwargs
from skate._options import Options
from skate._refs import ObjectRefGenerator
from skate._sources import news as new_sources
from skate._wire import ids
from skate._wire import messages as m
from skate._wire.launch import PRELOADABLE, Welcome, package_folder
from skate._wire.tracebacks import format_stacks
from skate.exceptions import ActorAlreadyExistsError, GetTimeoutError, ObjectLostError

if TYPE_CHECKING:
    from skate._engine import Results

_UNSENT_PUTS = 512
_VARIANTS_KEPT = 256

_state = attrgetter("_state")


class Published(NamedTuple):
    """A function or class in the store, and its definitions."""

    ref: Ref
    variants: dict[tuple[m.Work, m.Needs], Ref]


class Defined(NamedTuple):
    """A function's definition with one set of options, and what that was made from."""

    ref: Ref
    work: m.Work
    published: Published
    base: m.Env


class ClientEngine(ClusterCalls):
    objects_die_with_their_makers = False
    is_driver = False
    catch_up: Callable[[], None]
    """Tells the cluster of the modules in `_sources.news`. A worker never has any."""

    def __init__(self, connection: socket.socket, welcome: Welcome, store: Sequence[int], env: m.Env) -> None:
        self.welcome = welcome
        self.mint = ids.minter(welcome.client)
        self.ledger = Ledger(self, is_pushed_all=not welcome.head)
        self.link = Link(connection, self.ledger)
        self.store = Store(store, welcome.spill_dir, self.link, self.ledger)
        self.payloads = Payloads(self.store, self.ledger, self.mint)
        self.environments = Environments(env, package_folder(welcome.session_dir, welcome.job), self._share)
        self.measure = Meters(self.link, self.ledger).measure
        self._waiting = Waiting()
        self._streams: WeakValueDictionary[bytes, ClientStream] = WeakValueDictionary()
        self._shadows: WeakKeyDictionary[Ref, Ref] = WeakKeyDictionary()
        self._modules_seen = 0
        self._modules_reported: list[str] = []
        _engines.add(self)

    def start(self) -> None:
        self.link.start(self._on_messages, self._on_link_end)

    # What differs between a driver and a worker

    def before_call(self) -> bytes | None:
        """Return the id of the task that is making a call."""
        raise NotImplementedError

    def current_task(self) -> bytes | None:
        return None

    def begin_waiting(self) -> Callable[[], None] | None:
        """The caller is about to wait for objects. It calls what is returned when it stops."""
        return None

    def on_order(self, order: m.Interrupt | m.Consumed) -> None:
        pass

    def explain_end(self) -> m.Failure:
        raise NotImplementedError

    def current_actor(self) -> tuple[Ref, Interface] | None:
        return None

    def context(self) -> Context:
        welcome = self.welcome
        declared = json.loads(self.environments.base.declared)
        return Context(
            welcome.job,
            welcome.node,
            welcome.client.hex(),
            welcome.namespace,
            welcome.address,
            welcome.session_dir,
            welcome.node_address,
            declared,
        )

    def shutdown(self) -> None:
        raise NotImplementedError

    # Objects

    def put(self, value: object) -> Ref:
        kept: Kept = []
        payload = self.payloads.pack(value, kept, "the value given to put()")
        return self._publish(payload)

    def _publish(self, payload: m.Value) -> Ref:
        link, ledger = self.link, self.ledger
        ref = ledger.track(self.mint())
        ref._state = payload
        if type(payload) is bytes and len(ledger.unsent_puts) < _UNSENT_PUTS and link.end is None:
            with link.lock:
                ledger.unsent_puts[ref._id] = m.Put(ref._id, payload)
        else:
            link.send(m.Put(ref._id, payload))
        return ref

    def get(self, refs: list[Ref], timeout: float | None) -> list[Any]:
        if not all(map(_state, refs)):
            self._wait(refs, 0, timeout, stops_at_failure=True)
        unpack = self.payloads.unpack
        for ref in refs:
            if ref._engine is not self:
                raise _stale(ref)
            if ref._state is None or type(ref._state) is m.Failure:
                return self._fail(refs, timeout)
        return [unpack(ref._state) for ref in refs]

    def _fail(self, refs: list[Ref], timeout: float | None) -> list[Any]:
        if failed := next((ref for ref in refs if type(ref._state) is m.Failure), None):
            with self.link.lock:
                self.ledger.notes.append(m.Seen([ref._id for ref in refs]))
            self.ledger.inbox.put(None)
            raise self.payloads.error(failed._state)
        if missing := sum(ref._state is None for ref in refs):
            raise GetTimeoutError(f"get() timed out after {timeout:g} s, with {missing:,} of {len(refs):,} not ready.")
        return self.get(refs, 0)  # the last of them has just arrived

    def wait(self, refs: list[Ref], count: int, timeout: float | None, fetch: bool = True) -> list[int]:
        if not fetch and self.welcome.head:
            refs = self._shadows_of(refs)
        ready = _first_ready(refs, count)
        if len(ready) < count:
            self._wait(refs, len(refs) - count, timeout, stops_at_failure=False)
            ready = _first_ready(refs, count)
        return ready

    def _shadows_of(self, refs: list[Ref]) -> list[Ref]:
        """Refs that become ready with these, without their values being brought here."""
        shadows = self._shadows
        if fresh := [ref for ref in refs if ref._state is None and not ref._watched and ref not in shadows]:
            made = {ref: self.ledger.track(ids.shadow_id(ref._id), watched=True) for ref in fresh}
            self.link.ask(m.Watch([ref._id for ref in fresh], fetch=False))
            shadows.update(made)
        return [shadows.get(ref, ref) if ref._state is None else ref for ref in refs]

    def _wait(self, refs: list[Ref], spare: int, timeout: float | None, stops_at_failure: bool) -> None:
        link = self.link
        if unwatched := [ref for ref in refs if not (ref._watched or ref._state) or ref._engine is not self]:
            if stale := next((ref for ref in unwatched if ref._engine is not self), None):
                raise _stale(stale)
            watch = m.Watch([ref._id for ref in unwatched])
            if timeout is None and unwatched[0]._id.startswith(self.welcome.client):
                link.send(m.Ask(m.NO_REPLY, watch))  # had its own result been ready here, it would have been told
            else:
                link.ask(watch)
            for ref in unwatched:
                ref._watched = True
            if sum(ref._state is None for ref in refs) <= spare:
                return
        if link.end is not None:
            self._fail_all(link.end)
        if timeout == 0:
            return
        link.check_may_block()
        end_waiting = self.begin_waiting()
        try:
            self._waiting.wait(refs, spare, timeout, stops_at_failure, self.current_task())
        finally:
            if end_waiting is not None:
                end_waiting()

    def on_ready(self, ref: Ref, callback: Callable[[], object]) -> Callable[[], None]:
        if ref._state is None and self.link.end is not None:
            self._fail_all(self.link.end)
        if ref._state is None and not ref._watched:
            self.link.send(m.Ask(m.NO_REPLY, m.Watch([ref._id])))
            ref._watched = True
        end_waiting = self.begin_waiting() if ref._state is None else None

        def on_ready() -> None:
            if end_waiting is not None:
                end_waiting()
            callback()

        def withdraw() -> None:
            if is_in_time() and end_waiting is not None:
                end_waiting()

        is_in_time = self._waiting.call_when_ready(ref, on_ready, self.current_task())
        return withdraw

    def lend(self, refs: Collection[Ref], timeout: float | None) -> None:
        """`on_ready` has."""

    # Tasks and actors

    def submit(self, routine: Routine, args: Args, kwargs: Kwargs) -> Results:
        if new_sources:
            self.catch_up()
        code: Any = routine.target
        if code.captured is not None:
            code.refresh()
        defined: Defined | None = routine.cache
        if defined is None or defined.published is not code.cache or defined.base is not self.environments.base:
            defined = routine.cache = self._define(routine)
        definition, work = defined.ref, defined.work
        kept: Kept = []
        payload, inputs = self.payloads.pack_arguments(routine.parameters, args, kwargs, kept)
        id = self.mint()
        results = self.ledger.track(id) if work.returns == 1 else self._results(id, work)
        self.link.send(m.Submit(id, definition._id, payload, inputs, self.before_call()))
        return results

    def call(self, actor: Ref, routine: Routine, args: Args, kwargs: Kwargs) -> Results:
        if new_sources:
            self.catch_up()
        if (work := routine.cache) is None:
            work = routine.cache = specs.work_of(routine)
        kept: Kept = []
        payload, inputs = self.payloads.pack_arguments(routine.parameters, args, kwargs, kept)
        id = self.mint()
        results = self.ledger.track(id) if work.returns == 1 else self._results(id, work)
        self.link.send(m.Call(id, actor._id, work, payload, inputs, self.before_call()))
        return results

    def _results(self, id: bytes, work: m.Work) -> Results:
        if work.returns == m.STREAMING:
            stream = self._streams[id] = ClientStream(self, self.ledger.track(id), work.backpressure > 0)
            return ObjectRefGenerator(stream)
        return list(map(self.ledger.track, ids.result_ids(id, work.returns))) if work.returns else None

    def _published(self, code: Code) -> Published:
        published: Published | None = code.cache
        if published is None or published.ref._engine is not self:
            kept: Kept = []
            published = Published(self._publish(self.payloads.pack(code.target, kept, code.name, code.name)), {})
            code.remember(published, is_watched=self.is_driver)
        return published

    def _define(self, routine: Routine) -> Defined:
        assert isinstance(routine.target, Code)
        base = self.environments.base
        work, needs = specs.work_of(routine), self._needs(routine.name, routine.options, for_actor=False)
        function, variants = published = self._published(routine.target)
        if (definition := variants.get((work, needs))) is None:
            if len(variants) >= _VARIANTS_KEPT:
                variants.clear()
            definition = self.ledger.track(self.mint())
            self.link.send(m.Define(definition._id, function._id, work, needs))
            variants[work, needs] = definition
        return Defined(definition, work, published, base)

    def _needs(self, name: str, options: Options, for_actor: bool) -> m.Needs:
        return specs.needs_of(name, options, self.environments.resolve(options.runtime_env), for_actor)

    def create_actor(
        self, code: Code, options: Options, interface: Interface, args: Args, kwargs: Kwargs
    ) -> tuple[Ref, Interface]:
        if new_sources:
            self.catch_up()
        code.refresh()
        needs = self._needs(code.name, options, for_actor=True)
        namespace = options.namespace or self.welcome.namespace
        if options.get_if_exists and (found := self.find_actor(str(options.name), namespace)):
            return found
        cls = self._published(code).ref
        spec = m.ActorSpec(
            code.name,
            cls._id,
            needs,
            *specs.concurrency_of(options, interface),
            int(options.max_restarts),
            options.lifetime == "detached",
            options.name,
            namespace,
            interface.dumps(),
            bool(options.enable_task_events),
        )
        kept: Kept = []
        payload, inputs = self.payloads.pack_arguments(interface.constructor, args, kwargs, kept)
        actor = self.ledger.track(self.welcome.head + self.mint() if spec.detached else self.mint())
        request = m.CreateActor(actor._id, spec, payload, inputs, self.before_call())
        if options.name is None and not spec.detached:
            self.link.send(request)
            return actor, interface
        id, pickled_interface = self.link.ask(request)
        if id == actor._id:
            return actor, interface
        existing = self.adopt(id)
        if options.get_if_exists:
            return existing, load_interface(pickled_interface)
        del existing  # the traceback would keep the other actor alive
        raise ActorAlreadyExistsError(
            f"An actor named {options.name!r} already exists in the namespace {namespace!r}. "
            "Choose another name, or pass get_if_exists=True to use that one."
        )

    def cancel(self, ref: Ref, force: bool, recursive: bool) -> None:
        if self.is_shut_down:
            return
        request = m.Cancel(ids.task_of(ref._id), force, recursive)
        if force:
            self.link.ask(request)
        else:
            self.link.send(request)

    def _share(self, package: str) -> None:
        if self.welcome.head:
            self.link.ask(m.Share(package))

    def preload(self, modules: list[str]) -> None:
        """A package stands for its usual modules too, and a module for its package alone."""
        exact = {*modules, *(module.rpartition(".")[0] for module in modules)}
        named = [name for name in PRELOADABLE if name in exact or name.rpartition(".")[0] in modules]
        self.link.send(m.Imported([name for name in named if _is_installed(name)], are_awaited=True))

    def report_imports(self) -> None:
        """Tell the node which heavy modules are in use, so that new workers can start with them."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            if (loaded := [name for name in PRELOADABLE if name in sys.modules]) != self._modules_reported:
                self._modules_reported = loaded
                self.link.send(m.Imported(loaded))

    # On the reader thread

    def _on_messages(self, messages: list[m.ToClient]) -> None:
        find = self.ledger.find
        ready: list[Ref] = []
        for message in messages:
            if type(message) is m.Ready:
                if (ref := find(message.id)) is not None:
                    ref._state = message.payload
                    ready.append(ref)
            elif isinstance(message, m.Reply):
                self.link.on_reply(message)
            elif isinstance(message, m.Item):
                if (stream := self._streams.get(message.task)) is not None:
                    ready.append(stream.on_item(message))
                elif message.payload is not None:  # its generator was dropped, so it is let go at once
                    self.adopt(ids.item_id(message.task, message.index))
            elif isinstance(message, m.Probe):
                stacks = format_stacks() if message.wants_stacks else ""
                self.ledger.inbox.put(m.Probed(message.number, self._waiting.waits(), stacks))
            elif isinstance(message, m.Ended):
                self.link.end = message.failure
            elif not isinstance(message, m.Ready):
                self.on_order(message)
        if ready:
            self._waiting.announce(ready)

    def _on_link_end(self) -> m.Failure:
        failure = self.link.end = self.link.end or self.explain_end()
        self._fail_all(failure)
        return failure

    def _fail_all(self, failure: m.Failure) -> None:
        refs = [ref for ref in map(self.ledger.find, self.ledger.ids()) if ref is not None and ref._state is None]
        for ref in refs:
            ref._state = failure
        self._waiting.announce(refs)

    def abandon(self) -> None:
        """In a forked child."""
        text = "Skate cannot be used in a process that was forked from a driver or worker. Pass it plain values."
        self.link.abandon(m.Failure("RaySystemError", text))
        self._waiting = Waiting()


def _first_ready(refs: list[Ref], count: int) -> list[int]:
    return list(itertools.islice(itertools.compress(itertools.count(), map(_state, refs)), count))


def _stale(ref: Ref) -> ObjectLostError:
    return ObjectLostError(
        f"{ref} belongs to a cluster that this process has left. Refs do not outlive skate.shutdown(), "
        "and do not pass into a forked process."
    )


_engines: WeakSet[ClientEngine] = WeakSet()


def _after_fork_in_child() -> None:
    for engine in _engines:
        engine.abandon()


os.register_at_fork(after_in_child=_after_fork_in_child)


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None
