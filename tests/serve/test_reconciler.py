"""The controller's decisions, as orders of events."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skate.serve._control.autoscaler import Autoscaler
from skate.serve._control.reconciler import Hurry, Launch, Reconciler, Stop
from skate.serve._control.reports import overview, routing_table
from skate.serve._control.resources import Capacity
from skate.serve._control.state import App, Phase
from skate.serve._records import Address, Plan, Release, Settings
from skate.serve.config import AutoscalingConfig


class World:
    """One node with some GPUs. A replica's process does one thing each time that it is poked."""

    def __init__(self, gpus):
        self.reconciler, self.gpus, self.now = Reconciler({}), gpus, 0.0
        self.held, self.broken, self.log = {}, set(), []
        self.hanging, self.hurried = set(), []
        """The versions whose replicas never start or leave, and those that were told to hurry."""

    @property
    def app(self):
        return self.reconciler.apps["app"]

    def deploy(self, id, replicas, gpus=1, is_broken=False, digest=None, app="app", displaces=(), **settings):
        options = {"actor_options": {"num_gpus": gpus}, "settings": Settings(num_replicas=replicas, **settings)}
        plans = {"model": Plan(name="model", version=id, digest=digest or id, launcher=id, **options)}
        self.broken |= {id} if is_broken else set()
        self.reconciler.deploy(
            Release(id=id, app=app, ingress="model", plans=plans, route_prefix="/", displaces=list(displaces))
        )
        self.step()

    def step(self, seconds=0.5):
        self.now += seconds
        capacity = Capacity({"GPU": self.gpus - sum(self.held.values())}, [{"GPU": self.gpus}])
        for action in self.reconciler.step(capacity, self.now):
            if isinstance(action, Launch | Stop):
                self.log.append(("+" if isinstance(action, Launch) else "-") + action.plan.version)
            elif isinstance(action, Hurry):
                self.hurried.append(action.plan.version)

    def owner(self, replica):
        return next(app for app in self.reconciler.apps.values() if replica.id in app.replicas)

    def running(self, version):
        return self.app.replicas_of(version, Phase.RUNNING)

    def fail(self, version, count=1):
        """So many replicas fail together, and are replaced."""
        for replica in self.running(version)[:count]:
            self.reconciler.on_failed(self.app, replica, "it is sick", self.now)
        self.settle()

    def poke(self, replica):
        reconciler, app = self.reconciler, self.owner(replica)
        needs = app.plans[replica.version].needs["GPU"]
        if replica.is_placed and replica.version in self.hanging:
            pass
        elif replica.phase is Phase.STOPPING or (replica.is_placed and replica.version in self.broken):
            self.end(replica)
        elif not replica.is_placed:
            if sum(self.held.values()) + needs <= self.gpus:
                self.held[replica.id] = needs
                reconciler.on_placed(replica, self.now)
        elif replica.is_configuring:
            reconciler.on_configured(app, replica, None)
        else:
            reconciler.on_started(app, replica, Address(replica.id, "node", "folder"))
        self.step()

    def end(self, replica):
        self.held.pop(replica.id, None)
        self.reconciler.on_ended(self.owner(replica), replica, "it broke", self.now)

    def restart_controller(self):
        self.reconciler = Reconciler({"app": msgspec.msgpack.decode(msgspec.msgpack.encode(self.app), type=App)})

    def settle(self):
        for _ in range(60):
            self.step()
            for replica in [one for app in self.reconciler.apps.values() for one in app.replicas.values()]:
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


def updated(gpus=1, replicas=1, hangs=False, **settings):
    """A world in which "a" was serving when "b" was deployed."""
    world = World(gpus)
    world.deploy("a", replicas)
    world.settle()
    world.hanging |= {"b"} if hangs else set()
    world.deploy("b", replicas, **settings)
    world.settle()
    return world


@pytest.mark.parametrize(
    ("stated_s", "is_working", "minutes"), [(None, False, 2), (None, True, 60), (120, True, 2), (7200, False, 120)]
)
def test_starting_has_one_deadline_and_then_the_old_release_comes_back(stated_s, is_working, minutes):
    world = updated(hangs=True, startup_timeout_s=stated_s)
    (replica,) = world.app.replicas.values()
    for _ in range(minutes):
        assert world.app.staged
        if is_working:
            world.reconciler.on_work(replica, world.now)
        world.step(60)
    assert "startup_timeout_s" in overview(world.app).message
    world.hanging.clear()
    world.settle()
    assert (world.log, world.serving()) == (["+a", "-a", "+b", "-b", "+a"], ["a"])


def test_a_release_may_be_idle_for_longer_while_the_old_one_serves():
    world = updated(gpus=2, hangs=True)
    world.step(300)
    assert world.app.staged and world.serving() == ["a"]
    world.step(301)
    assert "was idle for 600 s" in overview(world.app).message


def test_waiting_for_a_node_has_a_deadline_only_once_live_replicas_have_made_room():
    world = World(1)
    world.held["another job"] = 1
    world.deploy("a", 1)
    world.step(10_000)
    world.held.clear()
    world.settle()
    world.deploy("b", 1)
    world.poke(*world.app.replicas.values())
    world.held["another job"] = 1
    world.settle()
    world.step(600)
    assert "did not get a process" in overview(world.app).message


def test_a_replica_that_hangs_in_reconfigure_is_replaced_by_one_with_the_old_settings():
    world = updated()
    world.deploy("c", 1, digest="b", user_config=b"new")
    world.step()
    world.step(601)
    assert "reconfigure" in overview(world.app).message
    world.settle()
    assert (world.log[3:], world.app.live.id, world.serving()) == (["-b", "+b"], "b", ["b"])


def test_replicas_are_replaced_when_their_user_config_is_taken_away():
    world = updated(user_config=b"some")
    world.deploy("c", 1, digest="b")
    world.settle()
    assert world.serving() == ["c"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_release_is_rolled_back_when_its_replicas_fail_one_after_another(gpus):
    world = updated(gpus)
    for _ in range(3):
        assert world.serving() == ["b"]
        world.step(200)
        world.restart_controller()
        world.fail("b")
    assert world.serving() == ["a"]
    assert (overview(world.app).status, world.app.launchers) == ("DEPLOY_FAILED", {"a"})


def test_replicas_that_fail_together_or_after_a_calm_time_roll_nothing_back():
    world = updated(gpus=4, replicas=4)
    world.fail("b", 4)
    assert world.app.launchers == {"a", "b"}
    world.step(301)
    assert world.app.launchers == {"b"}
    for _ in range(5):
        world.fail("b")
    assert (world.serving(), overview(world.app).status) == (["b"] * 4, "RUNNING")


def test_a_release_stays_if_the_one_before_it_cannot_start_either():
    world = updated()
    world.broken |= {"a", "b"}
    world.fail("b")
    assert "failed too" in overview(world.app).message
    world.broken.clear()
    world.step(60)
    world.settle()
    assert world.serving() == ["b"]


def test_a_failing_release_does_not_take_back_the_room_that_its_successor_waits_for():
    world = updated()
    world.reconciler.on_failed(world.app, *world.running("b"), "it is sick", world.now)
    world.deploy("c", 1)
    world.settle()
    assert (world.log[3:], world.serving()) == (["+c"], ["c"])


@pytest.mark.parametrize(("failures", "restored"), [(1, "b"), (2, "a")])
def test_a_rollback_skips_a_release_only_if_it_was_failing_itself(failures, restored):
    world = updated()
    for _ in range(failures):
        world.fail("b")
    world.deploy("c", 1)
    world.settle()
    for _ in range(3):
        world.fail("c")
    assert world.serving() == [restored]


def test_stuck_replicas_are_replaced_up_to_a_bound_and_roll_nothing_back_while_they_are_waited_for():
    world = updated(gpus=9)
    stuck = []
    while running := world.running("b"):
        stuck += running
        world.reconciler.on_stuck(world.app, *running, "it is blocked")
        for _ in range(3):
            world.step()
            for replica in world.app.replicas_of("b", Phase.STARTING):
                world.poke(replica)
    assert len(stuck) == 4
    world.settle()
    assert world.serving() == ["b"]


@pytest.mark.parametrize(("gpus", "hurried"), [(2, []), (1, ["a"])])
def test_a_leaving_replica_is_hurried_only_when_it_is_in_the_way(gpus, hurried):
    world = World(gpus)
    world.deploy("a", 1)
    world.settle()
    world.hanging.add("a")
    world.deploy("b", 1)
    world.settle()
    world.step(10_000)
    assert (world.hurried, world.app.failed) == (hurried, None)
    world.reconciler.delete("app")
    world.step()
    assert world.hurried.count("a") == 1


@pytest.mark.parametrize(("gpus", "is_broken", "left"), [(2, True, "app"), (2, False, "new"), (1, False, "new")])
def test_an_application_that_a_file_leaves_out_serves_until_its_route_or_room_is_taken(gpus, is_broken, left):
    world = World(gpus)
    world.deploy("a", 1)
    world.settle()
    world.deploy("b", 1, app="new", displaces=["app"], is_broken=is_broken)
    assert world.serving() == ["a"]
    world.settle()
    assert [app.name for app in world.reconciler.apps.values() if app.replicas] == [left]
    assert routing_table(world.reconciler.apps.values()).routes == {"/": (left, "model")}


EVENTS = st.one_of(
    st.tuples(st.just("deploy"), st.integers(1, 3), st.booleans(), st.booleans()),
    st.tuples(st.sampled_from(["poke", "poke", "poke", "crash"]), st.integers(0, 9)),
    st.tuples(st.sampled_from(["restart", "settle", "sicken", "wait"])),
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
        elif kind == "sicken":
            world.fail(world.app.live.plans["model"].version)
        elif kind == "wait":
            world.step(700)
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
