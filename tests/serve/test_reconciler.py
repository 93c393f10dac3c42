"""The controller's decisions, as orders of events."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skate.serve._control.autoscaler import Autoscaler
from skate.serve._control.reconciler import Capacity, Configure, Launch, Reconciler
from skate.serve._control.reports import overview, routing_table
from skate.serve._control.state import App, Phase
from skate.serve._records import Address, Plan, Release, Settings
from skate.serve.config import AutoscalingConfig


class World:
    """One node with some GPUs. A replica's process does one thing each time that it is poked."""

    def __init__(self, gpus):
        self.reconciler, self.gpus, self.now = Reconciler({}), gpus, 0.0
        self.held, self.broken, self.log = {}, set(), []

    @property
    def app(self):
        return self.reconciler.apps["app"]

    def deploy(self, id, replicas, gpus=1, is_broken=False, digest=None):
        options = {"actor_options": {"num_gpus": gpus}, "settings": Settings(num_replicas=replicas)}
        plans = {"model": Plan(name="model", version=id, digest=digest or id, **options)}
        self.broken |= {id} if is_broken else set()
        self.reconciler.deploy(Release(id=id, app="app", ingress="model", plans=plans, route_prefix="/"))
        self.step()

    def step(self):
        self.now += 0.5
        capacity = Capacity({"GPU": self.gpus - sum(self.held.values())}, [{"GPU": self.gpus}])
        for action in self.reconciler.step(capacity, self.now):
            if not isinstance(action, Configure):
                self.log.append(("+" if isinstance(action, Launch) else "-") + action.plan.version)

    def poke(self, replica):
        reconciler, needs = self.reconciler, self.app.plans[replica.version].needs["GPU"]
        if replica.phase is Phase.STOPPING or (replica.is_placed and replica.version in self.broken):
            self.end(replica)
        elif not replica.is_placed:
            if sum(self.held.values()) + needs <= self.gpus:
                self.held[replica.id] = needs
                reconciler.on_placed(replica, self.now)
        elif replica.is_configuring:
            reconciler.on_configured(self.app, replica, None)
        else:
            reconciler.on_started(self.app, replica, Address(replica.id, "node", "folder"))
        self.step()

    def end(self, replica):
        self.held.pop(replica.id, None)
        self.reconciler.on_ended(self.app, replica, "it broke", self.now)

    def restart_controller(self):
        self.reconciler = Reconciler({"app": msgspec.msgpack.decode(msgspec.msgpack.encode(self.app), type=App)})

    def settle(self):
        for _ in range(60):
            self.step()
            for replica in list(self.app.replicas.values()):
                self.poke(replica)

    def serving(self):
        target = routing_table([self.app]).targets["app", "model"]
        return [self.app.replicas[address.replica].version for address in target.replicas]


@pytest.mark.parametrize(("gpus", "log"), [(4, "+b +b -a -a"), (3, "+b -a +b -a"), (2, "-a +b -a +b")])
def test_an_update_uses_what_room_there_is(gpus, log):
    world = World(gpus)
    world.deploy("a", 2)
    world.settle()
    world.deploy("b", 2)
    world.settle()
    assert world.log[2:] == log.split()
    assert world.serving() == ["b", "b"]


def test_a_replica_that_no_node_could_hold_displaces_nothing():
    world = World(2)
    world.deploy("a", 2)
    world.settle()
    world.deploy("b", 1, gpus=3)
    world.settle()
    assert world.serving() == ["a", "a"]
    assert "Waiting for 1" in overview(world.app).deployments["model"].message


EVENTS = st.one_of(
    st.tuples(st.just("deploy"), st.integers(1, 3), st.booleans(), st.booleans()),
    st.tuples(st.sampled_from(["poke", "poke", "poke", "crash"]), st.integers(0, 9)),
    st.tuples(st.sampled_from(["restart", "settle"])),
)


@given(st.integers(3, 6), st.lists(EVENTS, max_size=40))
def test_any_order_of_events_ends_with_one_whole_release_serving(gpus, events):
    world = World(gpus)
    world.deploy("first", 2)
    world.settle()
    for number, (kind, *details) in enumerate(events):
        replicas = list(world.app.replicas.values())
        if kind == "deploy":
            count, is_broken, is_same = details
            digest = world.app.live.plans["model"].digest if is_same and not is_broken else None
            world.deploy(str(number), count, is_broken=is_broken, digest=digest)
        elif kind == "restart":
            world.restart_controller()
        elif kind == "settle":
            world.settle()
        elif replicas:
            (world.poke if kind == "poke" else world.end)(replicas[details[0] % len(replicas)])
            world.step()
        assert not world.broken & set(world.serving())
    world.settle()
    plan = world.app.live.plans["model"]
    assert world.serving() == [plan.version] * plan.settings.num_replicas
    assert len(world.app.replicas) == plan.settings.num_replicas
    assert not (world.app.staged or world.app.outgoing or world.app.evicted)


def scale(loads, count, **options):
    """The counts, given a load for each second."""
    config = AutoscalingConfig(**{"max_replicas": 10, "look_back_period_s": 0.5, "upscale_delay_s": 0} | options)
    autoscaler, counts = Autoscaler(), []
    for now, load in enumerate(loads):
        if load is not None:
            autoscaler.report("router", load, now)
        counts.append(count := autoscaler.decide(config, count, now))
    return counts


def test_a_change_must_be_wanted_for_its_whole_delay():
    assert scale([8, 8, 2, 8, 8, 8, 99], 1, upscale_delay_s=2) == [1, 1, 1, 1, 1, 4, 4]
    assert scale([99, 0, 0, 0], 1, downscale_delay_s=2) == [10, 10, 10, 1]


def test_zero_has_its_own_delay_and_is_left_at_once():
    options = {"min_replicas": 0, "downscale_delay_s": 0, "downscale_to_zero_delay_s": 2, "upscale_delay_s": 100}
    assert scale([0, 0, 0.001, 0, 0, 0, 0.001], 3, **options) == [1, 1, 1, 1, 1, 0, 1]


def test_factors_slow_a_change_without_stopping_it():
    assert scale([18] * 4, 1, upscaling_factor=0.5) == [5, 7, 8, 9]
    assert scale([2] * 4, 4, downscaling_factor=0.1, downscale_delay_s=0) == [3, 2, 1, 1]


def test_the_load_of_a_router_that_has_died_is_forgotten():
    assert scale([8, None, None], 1, downscale_delay_s=0) == [4, 4, 1]
