"""Drives the deciding core through arbitrary orders of events."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from simulation import Simulation, amounts
from skate._wire import limits
from skate._wire import messages as m

SHAPES = [{"CPU": 1}, {"CPU": 1}, {"CPU": 2}, {"CPU": 0.5}, {}, {"GPU": 0.5}, {"CPU": 1, "GPU": 1}, {"CPU": 3}]
ERROR = m.Failure("RayTaskError", "boom")
picks = st.integers(0, 1000)


def pick(items, number):
    return items[number % len(items)] if items else None


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim = Simulation(cpus=2, gpus=2)
        self.definitions = [self.sim.define(shape, max_retries=1) for shape in SHAPES]
        self.definitions.append(self.sim.define({"CPU": 1}, max_retries=1, max_calls=1))
        self.tasks, self.actors = [], []
        self.inputs = {}
        self.may_start = Counter()
        """How many more times each task may begin."""
        self.calls = {}
        """Each call's actor, and its position among all calls."""
        self.begun = {}
        self.has_lent = False

    def note(self, id, inputs):
        self.tasks.append(id)
        self.inputs[id] = inputs
        self.may_start[id] = 1

    @rule(definition=picks, inputs=st.lists(picks, max_size=2), copies=st.sampled_from([1, 1, 12]))
    def submit(self, definition, inputs, copies):
        inputs = [pick(self.tasks, number) for number in inputs if self.tasks]
        for _ in range(copies):
            self.note(self.sim.submit(pick(self.definitions, definition), inputs), inputs)

    @rule(shape=st.sampled_from(SHAPES), max_restarts=st.integers(0, 2))
    def create_actor(self, shape, max_restarts):
        self.actors.append(self.sim.create_actor(shape, max_restarts))

    @rule(actor=picks, inputs=st.lists(picks, max_size=1), retries=st.integers(0, 1), copies=st.integers(1, 3))
    def call(self, actor, inputs, retries, copies):
        inputs = [pick(self.tasks, number) for number in inputs if self.tasks]
        for _ in range(copies if self.actors else 0):
            id = self.sim.call(pick(self.actors, actor), inputs, max_retries=retries, retry_on=bool(retries))
            self.note(id, inputs)
            self.calls[id] = pick(self.actors, actor), len(self.calls)
            inputs = []

    @rule(bundle=st.sampled_from(SHAPES[:4] + SHAPES[5:7]))
    def create_group(self, bundle):
        request = m.CreateGroup(self.sim.mint(), [amounts(bundle)] * 2, "PACK", "", False, b"ready")
        if self.sim.core.groups.create(request, self.sim.driver, 0) is None:
            self.sim.core.scheduler.is_dirty = True
            self.definitions.append(self.sim.define(bundle, m.Placement(request.id), max_retries=1))

    @rule(group=picks)
    def remove_group(self, group):
        if group := pick(list(self.sim.core.groups.live.values()), group):
            self.sim.core.scheduler.remove_group(group)

    def begin(self, process):
        if process.current is None and (run := process.claim()) and run.id in self.inputs:
            self.may_start[run.id] -= 1
            assert self.may_start[run.id] >= 0, "it ran twice"
            assert len(run.inputs) == len(self.inputs[run.id]) and set(run.inputs) <= {b"result"}
            if run.id in self.calls:
                actor, position = self.calls[run.id]
                assert position >= self.begun.get(actor, 0), "an actor's calls ran out of order"
                self.begun[actor] = position

    @rule(process=picks, steps=st.lists(st.sampled_from("bfrbfrbfrslewu"), min_size=1, max_size=8))
    def work(self, process, steps):
        for step in steps if (process := pick(self.sim.processes, process)) else ():
            if step == "b":
                self.begin(process)
            elif step == "r":
                self.sim.read(process)
            elif step == "s":
                self.sim.core.settle()
            elif process.current is None:
                continue
            elif step in "wu":
                self.has_lent = True
                process.unread.append(m.Blocked(process.current.id, step == "w"))
            elif step == "e":
                may_retry = process.current.id not in self.calls or process.current.work.retry_on
                self.may_start[process.current.id] += may_retry
                process.finish(failure=ERROR, retry=may_retry and process.current.id in self.inputs)
            else:
                process.finish(seconds=1.0 if step == "l" else 0.0)

    @rule(process=picks, before_hello=st.booleans())
    def crash(self, process, before_hello):
        if process := pick(self.sim.processes, process):
            if before_hello and list(process.unread) == [m.Hello()] and process.current is None:
                process.unread.clear()
            self.exit(process)

    def exit(self, process):
        if process.current is not None:
            self.may_start[process.current.id] += 1
        self.sim.exit(process)

    @rule(task=picks, force=st.booleans())
    def cancel(self, task, force):
        if task := pick(self.tasks, task):
            self.sim.send(m.Cancel(task, force and task not in self.calls, True))

    @rule(actor=picks, no_restart=st.booleans())
    def kill_actor(self, actor, no_restart):
        if actor := pick(self.actors, actor):
            self.sim.send(m.Kill(actor, no_restart))
            for process in [process for process in self.sim.processes if process.is_ending]:
                for done in process.unread:  # the node has given up on these, so they may be made again
                    self.may_start[getattr(done, "task", None)] += 1
                self.exit(process)
            self.begun.pop(actor, None)

    @rule(seconds=st.sampled_from([0.0, 0.11, 3.0]))
    def tick(self, seconds):
        self.sim.tick(seconds)

    @invariant()
    def nothing_is_oversubscribed(self):
        core = self.sim.core
        grants = [lease.grant for lease in core.scheduler.leases.values()]
        groups = [*core.groups.live.values(), *core.groups.removed.values()]
        grants += [grant for group in groups for grant in group.grants]
        for pool in (self.sim.pool, *(pool for group in groups for pool in group.pools)):
            own = [grant for grant in grants if grant.pool is pool]
            held = sum((Counter(dict(grant.amounts)) for grant in own), Counter())
            held["CPU"] -= sum(grant.lent_cpu for grant in own)
            assert {name: total - held[name] for name, total in pool.total.items()} == pool.free
            assert min(pool.free_gpus.values(), default=0) >= 0
            if "CPU" in pool.total and not self.has_lent:  # taking a loan back may overdraw, for a while
                assert pool.free["CPU"] >= 0

    def teardown(self):
        sim, core = self.sim, self.sim.core
        for actor in self.actors:
            sim.send(m.Kill(actor, True))
        for group in list(core.groups.live.values()):
            core.scheduler.remove_group(group)
        for _ in range(1000):
            sim.tick()
            for process in list(sim.processes):
                if process.is_ending:
                    self.exit(process)
                    continue
                self.begin(process)
                if process.current is not None:
                    process.finish()
                sim.read(process)
            if not core.tasks.unfinished and not core.scheduler.leases:
                break
        assert not core.tasks.unfinished
        assert all(sim.payload(id) is not None for id in self.tasks)
        assert sorted(ready.id for ready in sim.driver.link) == sorted(self.tasks)
        assert (sim.pool.free, sim.pool.free_gpus) == (sim.pool.total, sim.pool.total_gpus)
        core.objects.release_all(sim.driver)
        core.settle()
        assert core.objects.entries.keys() == core.groups.removed.keys()
        assert not (core.definitions or core.actors.known or core.scheduler.waiting.count)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=150, stateful_step_count=60)


def warmed_up():
    """Two idle workers, and a function that is known to be short."""
    sim = Simulation(cpus=2)
    short = sim.define({"CPU": 1}, max_retries=1)
    sim.submit(short), sim.submit(short)
    sim.core.settle()
    for process in sim.processes:
        process.claim()
        process.finish()
        sim.read(process)
    return sim, short


def test_tasks_queued_behind_a_slow_one_move_to_a_free_cpu():
    sim, short = warmed_up()
    ids = [sim.submit(short) for _ in range(10)]
    sim.core.settle()
    stuck, free = sim.processes
    assert len(stuck.queue) > 1
    slow = stuck.claim().id
    while free.claim():
        free.finish()
        sim.read(free)
        sim.core.settle()
    assert [id for id in ids if sim.payload(id) is None] == [slow]


def test_tasks_that_a_dead_worker_never_began_use_no_retry():
    sim, short = warmed_up()
    for _ in range(10):
        sim.submit(short)
    sim.core.settle()
    doomed = sim.processes[0]
    begun = doomed.claim().id
    sim.exit(doomed)
    assert [task.id for task in sim.core.tasks.unfinished.values() if task.retries_used] == [begun]


def test_a_worker_that_can_never_start_fails_its_task():
    sim = Simulation()
    id = sim.submit(sim.define({"CPU": 1}, max_retries=-1))
    sim.core.settle()
    while sim.processes:
        sim.processes[0].unread.clear()
        sim.exit(sim.processes[0])
        sim.core.settle()
    assert "No worker could be started" in sim.payload(id).text


def test_actor_keeps_its_arguments_through_a_false_start():
    sim = Simulation()
    argument = sim.put(b"argument")
    sim.create_actor({}, inputs=[argument])
    sim.send(m.Holds({argument: False}))
    sim.core.settle()
    sim.processes[0].unread.clear()
    sim.exit(sim.processes[0])
    sim.core.settle()
    assert sim.processes[0].claim().inputs == [b"argument"]
    sim.processes[0].finish()
    sim.read(sim.processes[0])
    assert argument not in sim.core.objects.entries


def begin_all(sim, then):
    """Have each worker that can start a task do so, and pass the new ones to `then`."""
    sim.core.settle()
    for process in list(sim.processes):
        if process.current is None and process.claim():
            sim.read(process)
            then(process)


def test_parents_of_queueing_children_do_not_each_get_a_process():
    sim = Simulation(cpus=2, gpus=1)
    parent, child = sim.define({"CPU": 1}), sim.define({"GPU": 1})
    for _ in range(500):
        sim.submit(parent)

    def act(process):
        if process.current.work == parent:
            sim.submit(child, client=process, parent=process.current.id)
            sim.send(m.Blocked(process.current.id, True), process)

    while sim.core.now < 60:
        begin_all(sim, act)
        sim.tick()
    assert len(sim.processes) <= 12


@pytest.mark.parametrize("parents_wait", [False, True])
def test_only_unfinished_parents_count_as_nesting(parents_wait):
    sim = Simulation(cpus=2)
    definition = sim.define({"CPU": 1})
    chain = [sim.submit(definition)]

    def act(process):
        chain.append(sim.submit(definition, client=process, parent=process.current.id))
        if parents_wait:
            sim.send(m.Blocked(process.current.id, True), process)
        else:
            process.finish()
            sim.read(process)

    while len(chain) < limits.NESTING_DEPTH + 10 and sim.payload(chain[-1]) is None:
        begin_all(sim, act)
    if parents_wait:
        assert len(chain) == limits.NESTING_DEPTH + 1
        assert "1,000 calls deep" in sim.payload(chain[-1]).text
    else:
        assert sim.payload(chain[-1]) is None


def test_tasks_of_many_shapes_cost_no_more_each_and_warn_once(monkeypatch):
    sim = Simulation(cpus=2)
    attempts, acquire = Counter(), sim.pool.acquire
    monkeypatch.setattr(sim.pool, "acquire", lambda asked: attempts.update([None]) or acquire(asked))
    needs = [m.Needs(amounts({"CPU": 1}), m.Env((("N", str(number)),))) for number in range(1000)]
    results = [sim.submit(sim.define_with(one)) for one in needs]
    for _ in range(100):
        sim.tick()
    assert len(sim.warnings) == 1
    while sim.payload(results[-1]) is None:
        begin_all(sim, lambda process: (process.finish(), sim.read(process)))
        sim.tick(0.001)
        for process in [process for process in sim.processes if process.is_ending]:
            sim.exit(process)
        assert len(sim.processes) < 50
    assert attempts[None] < 5000
