import re

import pytest

import skate
from skate import util
from support import run_script

pytestmark = pytest.mark.conformance


@skate.remote
class Idle:
    def ping(self):
        return True


def test_no_program_runs_through_ray_client():
    assert skate.util.client.ray.is_connected() is False


def test_every_public_name_loads_but_only_on_use(tmp_path):
    source = """
        import sys, skate, skate.util

        assert not {"asyncio", "concurrent.futures", "joblib", "multiprocessing", "skate._map"} & set(sys.modules)
        from skate.util import *
        assert "joblib" not in sys.modules and not skate.is_initialized()
        print(get_node_ip_address())
    """
    assert run_script(tmp_path, source).stdout == "127.0.0.1\n"


def test_the_address_is_the_nodes(either):
    assert util.get_node_ip_address() == skate.nodes()[0]["NodeManagerAddress"]


def test_named_actors_are_listed_by_namespace(start_either):
    start_either(namespace="here")
    actors = [Idle.options(name="a").remote(), Idle.options(name="b", namespace="there").remote(), Idle.remote()]
    assert all(skate.get([actor.ping.remote() for actor in actors]))
    assert util.list_named_actors() == ["a"]
    assert util.list_named_actors(all_namespaces=True) == [
        {"name": "a", "namespace": "here"},
        {"name": "b", "namespace": "there"},
    ]


def test_actor_death_waits_for_the_last_life(either):
    actor = Idle.options(max_restarts=1, max_task_retries=1).remote()
    death = util.actor_death(actor)
    skate.get(actor.ping.remote())
    skate.kill(actor, no_restart=False)
    assert skate.get(actor.ping.remote())
    assert not skate.wait([death], timeout=0)[0]
    skate.kill(actor)
    assert "kill" in skate.get(death) == skate.get(util.actor_death(actor))


def test_actor_death_does_not_keep_the_actor_alive(either):
    death = util.actor_death(Idle.remote())
    assert re.search("last handle|all references", skate.get(death))  # the second is Ray's wording


def test_actor_death_needs_a_handle():
    with pytest.raises(TypeError, match="actor handle"):
        util.actor_death(Idle)
