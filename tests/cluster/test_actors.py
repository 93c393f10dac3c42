import os

import pytest

import skate
from clusters import Log, array, here, on, run, wait_for
from skate.exceptions import ActorDiedError
from support import is_gone, until


def test_calls_keep_their_order_while_inputs_are_fetched(nodes, tmp_path):
    log = Log.options(**on(nodes.a)).remote()
    slow = run.options(**on(nodes.b)).remote(lambda: wait_for(tmp_path / "go") or array._function(0))
    log.add.remote(slow)
    for number in range(1, 200):
        log.add.remote(array.options(**on(nodes.b)).remote(number) if number % 50 == 0 else [number])
    (tmp_path / "go").touch()
    assert [entry[0] for entry in skate.get(log.read.remote())] == list(range(200))


def test_a_name_is_one_across_the_cluster(nodes):
    make = run.options(num_cpus=0, scheduling_strategy="SPREAD")
    handles = skate.get([make.remote(lambda: Log.options(name="one", get_if_exists=True).remote()) for _ in range(3)])
    assert len(set(skate.get([handle.run.remote(os.getpid) for handle in handles]))) == 1
    with pytest.raises(ValueError, match="already exists"):
        Log.options(name="one").remote()
    skate.kill(skate.get_actor("one"))
    with pytest.raises(ActorDiedError):
        skate.get(handles[0].read.remote())
    assert skate.get(Log.options(name="one").remote(2).read.remote()) == [2]


def test_an_actor_ends_with_its_last_handle_on_any_node(nodes):
    keeper, kept = Log.options(**on(nodes.a)).remote(), Log.options(**on(nodes.b)).remote()
    pid = skate.get(kept.run.remote(os.getpid))
    skate.get(keeper.add.remote(kept))
    del kept
    assert skate.get(skate.get(keeper.read.remote())[0].run.remote(os.getpid)) == pid
    del keeper
    until(lambda: is_gone(pid))


def test_an_actor_whose_process_dies_restarts_and_keeps_the_order(nodes):
    log = Log.options(max_restarts=1, max_task_retries=1, **on(nodes.a)).remote()
    os.kill(skate.get(log.run.remote(os.getpid)), 9)
    for number in range(100):
        log.add.remote(number)
    assert skate.get(log.read.remote()) == list(range(100))
    with pytest.raises(ActorDiedError, match="exit"):
        skate.get(log.run.remote(os._exit, 3))


def test_a_constructor_s_error_reaches_every_caller(nodes):
    @skate.remote(resources={"a": 1})
    class Broken:
        def __init__(self):
            raise KeyError("no model")

        def ask(self):
            pass

    broken = Broken.remote()
    for ref in (broken.ask.remote(), run.options(**on(nodes.b)).remote(lambda: skate.get(broken.ask.remote()))):
        with pytest.raises(ActorDiedError, match="no model"):
            skate.get(ref)


def test_actors_fill_the_cluster_and_one_more_waits_for_any_of_them(nodes):
    actors = [Log.options(num_cpus=1).remote() for _ in range(3)]
    homes = skate.get([actor.run.remote(here) for actor in actors])
    assert len(set(homes)) == 3
    for index in range(3):
        extra = Log.options(num_cpus=1).remote()
        answer = extra.run.remote(here)
        assert not skate.wait([answer], timeout=0.2)[0]
        actors[index] = extra
        assert skate.get(answer) == homes[index]


def test_a_caller_that_has_seen_an_actor_die_finds_its_name_free(nodes):
    named = Log.options(name="brief", lifetime="detached", get_if_exists=True, **on(nodes.a))

    def use_and_end():
        for _ in range(25):
            actor = named.remote()
            assert skate.get(actor.read.remote()) == []
            with pytest.raises(skate.exceptions.RayActorError):
                skate.get(actor.run.remote(skate.actor.exit_actor))

    skate.get(run.options(**on(nodes.b)).remote(use_and_end))
