"""How a program reaches a Ray cluster, and what is refused on the way. Tests that name `ray_cluster` run on Ray."""

import os
import sys

import pytest

import skate
from skate import exceptions
from support import run_script

ONE_NODE = {"num_cpus": 2, "num_gpus": 0}
UNSET = {"SKATE_ENGINE": "", "SKATE_ADDRESS": "", "RAY_ADDRESS": ""}


@skate.remote
def double(number):
    return 2 * number


def test_an_unknown_engine_is_named(monkeypatch):
    with pytest.raises(ValueError, match='engine must be "skate" or "ray"'):
        skate.init(engine="dask")
    monkeypatch.setenv("SKATE_ENGINE", "Ray")
    with pytest.raises(ValueError, match="SKATE_ENGINE must be"):
        skate.init()


def test_the_option_overrides_the_variable(start, monkeypatch):
    monkeypatch.setenv("SKATE_ENGINE", "ray")
    start(engine="skate")
    assert skate.get(double.remote(2)) == 4


def test_local_mode_cannot_be_on_ray():
    with pytest.raises(ValueError, match="local_mode"):
        skate.init(engine="ray", local_mode=True)


def test_without_ray_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match="pip install ray=="):
        skate.init(engine="ray")
    assert not skate.is_initialized()


def test_the_alias_is_not_taken_for_ray(tmp_path):
    command = sys.executable, "-m", "skate", "run"
    result = run_script(tmp_path, "import ray; ray.init()", env={"SKATE_ENGINE": "ray"}, command=command, check=False)
    assert "needs the real Ray" in result.stderr


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_cpus": 4}, ValueError, "num_cpus describes a new cluster"),
        ({"address": "local"}, ValueError, "call ray.init"),
        ({"address": "ray://127.0.0.1:10001"}, ValueError, "ray job submit"),
        ({"address": "127.0.0.1:1"}, ConnectionError, "Cannot reach Ray at 127.0.0.1:1"),
    ],
)
def test_skate_never_starts_ray(ray_cluster, options, error, message):
    ray_cluster.ray.shutdown()
    with pytest.raises(error, match=message):
        skate.init(engine="ray", **options)
    assert not ray_cluster.ray.is_initialized()


def test_auto_without_a_cluster_fails(ray_cluster, tmp_path):
    ray_cluster.stop()
    source = "import skate; skate.init(engine='ray')"
    result = run_script(tmp_path, source, env=UNSET | {"RAY_TMPDIR": str(tmp_path)}, check=False)
    assert "ConnectionError" in result.stderr


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_script_runs_on_ray_and_shows_its_workers_output(ray_cluster, tmp_path, by_variable):
    ray_cluster.provide(ONE_NODE)
    source = f"""
        import sys, skate
        {"" if by_variable else f"skate.init(engine='ray', address={ray_cluster.address!r})"}

        @skate.remote
        def where():
            print("said in a task")
            return sys.modules["ray"].get_runtime_context().get_task_name()

        print("ran", skate.get(where.remote()))
    """
    env = {"SKATE_ENGINE": "ray", "SKATE_ADDRESS": ray_cluster.address} if by_variable else {}
    output = run_script(tmp_path, source, env=UNSET | env).stdout
    assert "ran where" in output
    assert "said in a task" in output


def test_a_program_may_use_both_on_one_connection(ray_cluster):
    ray = ray_cluster.ray
    ray_cluster.start(**ONE_NODE)
    theirs = ray.remote(type("Theirs", (), {"pid": lambda self: os.getpid()})).options(name="theirs").remote()
    assert skate.get(double.remote(1)) == 2
    with pytest.raises(ValueError, match=r"made with Ray.*ray\.get_actor"):
        skate.get_actor("theirs")
    skate.shutdown()
    with pytest.raises(ValueError, match="namespace comes too late"):
        skate.init(namespace="other")
    assert ray.get(theirs.pid.remote()) != os.getpid()


def test_refs_do_not_start_ray_after_shutdown(ray_cluster):
    ray_cluster.start(**ONE_NODE, namespace="own connection")
    ref, actor = double.remote(1), skate.remote(type("Idle", (), {"nothing": lambda self: None})).remote()
    skate.shutdown()
    with pytest.raises(exceptions.ObjectLostError, match="shutdown"):
        actor.nothing.remote()
    assert not ray_cluster.ray.is_initialized()
    with pytest.raises(exceptions.ObjectLostError, match="shutdown"):
        skate.get(ref)


def test_what_ray_cannot_honour_is_refused_by_name(ray_cluster, tmp_path):
    ray_cluster.start(**ONE_NODE)

    def items():
        yield 1

    with pytest.raises(ValueError, match="timeout_s for a generator"):
        skate.remote(items).options(timeout_s=1).remote()
    with pytest.raises(ValueError, match="working_dir only in the runtime_env of init"):
        double.options(runtime_env={"working_dir": str(tmp_path)}).remote(1)
    with pytest.raises(ValueError, match="_owner"):
        skate.put(1, _owner=object())


def test_a_ray_without_a_private_name_that_skate_uses_is_refused_by_that_name(ray_cluster, monkeypatch):
    monkeypatch.delattr("ray._private.state.available_resources_per_node")
    with pytest.raises(RuntimeError, match=r"lacks ray\._private\.state\.available_resources_per_node"):
        skate.init(engine="ray")
