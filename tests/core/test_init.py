import logging
import os
import socket
import threading
from pathlib import Path

import psutil
import pytest

import skate
from probes import Counter, MiB, call, descendants, echo, held
from skate.exceptions import RayError, RaySystemError
from support import is_gone, run_script, until


def test_init_and_shutdown_switch_is_initialized(start):
    assert not skate.is_initialized()
    start()
    assert skate.is_initialized()
    skate.shutdown()
    assert not skate.is_initialized()


def test_second_init_is_an_error_unless_ignored(cluster):
    ref = skate.put(1)
    with pytest.raises(RuntimeError, match="ignore_reinit_error"):
        skate.init()
    assert skate.init(num_cpus=7, ignore_reinit_error=True)["session_dir"] == cluster["session_dir"]
    assert skate.cluster_resources()["CPU"] == 2
    assert skate.get(ref) == 1


def test_functions_and_classes_work_again_after_a_new_init(start):
    for cpus in (1, 3):
        start(num_cpus=cpus)
        assert skate.cluster_resources()["CPU"] == cpus
        assert skate.get([echo.remote(cpus), Counter.remote().add.remote()]) == [cpus, 1]
        skate.shutdown()


def test_init_is_a_context_manager(start):
    with start() as session:
        assert session.dashboard_url is None
        assert session.address_info["node_id"] == skate.nodes()[0]["NodeID"]
        assert Path(session.address_info["session_dir"]).is_dir()
    assert not skate.is_initialized()


def test_shutdown_ends_busy_workers_and_detached_actors(start, gate):
    before = set(descendants())
    start()
    actor = Counter.options(name="kept", lifetime="detached").remote()
    refs = [held.remote(gate), actor.hold.remote(gate)]
    assert len(gate.arrivals(2)) == len(refs)
    processes = set(descendants()) - before
    skate.shutdown()
    until(lambda: all(is_gone(process.pid) for process in processes), timeout=5)


def test_shutdown_wakes_a_thread_that_waits(cluster, gate):
    ref, errors = held.remote(gate), []

    def wait_for_it():
        try:
            skate.get(ref)
        except RayError as error:
            errors.append(error)

    thread = threading.Thread(target=wait_for_it, daemon=True)
    thread.start()
    gate.arrivals(1)
    skate.shutdown()
    thread.join(20)
    assert len(errors) == 1


def test_refs_and_handles_of_an_earlier_cluster_fail_instead_of_hanging(start, gate):
    start()
    ref, actor = held.remote(gate), Counter.remote()
    skate.shutdown()
    start()
    for use in (lambda: ref, lambda: echo.remote(ref), actor.add.remote):
        with pytest.raises(RayError) as caught:
            skate.get(use(), timeout=20)
        assert not isinstance(caught.value, TimeoutError)
    assert skate.get(echo.remote(1)) == 1


def test_a_task_cannot_shut_down_or_restart_the_cluster(cluster):
    def meddle():
        skate.init(ignore_reinit_error=True)
        skate.shutdown()
        return skate.is_initialized(), skate.get(echo.remote(1))

    assert skate.get(call.remote(meddle)) == (True, 1)


def missing_actor():
    with pytest.raises(ValueError, match="nobody"):
        skate.get_actor("nobody")


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda: skate.get([]), id="get"),
        pytest.param(lambda: skate.put(1), id="put"),
        pytest.param(lambda: skate.wait([]), id="wait"),
        pytest.param(lambda: echo.remote(), id="task"),
        pytest.param(lambda: Counter.remote(), id="actor"),
        missing_actor,
        skate.get_gpu_ids,
        skate.get_runtime_context,
    ],
)
def test_first_use_starts_a_cluster(start, use):
    use()
    assert skate.is_initialized()


@pytest.mark.parametrize("ask", [skate.nodes, skate.cluster_resources, skate.available_resources])
def test_asking_about_the_cluster_does_not_start_one(start, ask):
    with pytest.raises(RaySystemError, match="init"):
        ask()
    assert not skate.is_initialized()


def test_options_for_parts_that_skate_lacks_are_accepted(start, tmp_path):
    start(
        address="local",
        include_dashboard=False,
        dashboard_host="127.0.0.1",
        dashboard_port=8265,
        configure_logging=False,
        logging_level=logging.ERROR,
        _system_config={"anything": 1},
        _redis_password="unused",
        _node_ip_address="127.0.0.1",
        _memory=500 * MiB,
        _temp_dir=tmp_path,
    )
    assert skate.get(echo.remote(1)) == 1
    assert skate.cluster_resources()["memory"] == 500 * MiB


def test_address_of_no_cluster_is_an_error_unless_local_overrides_it(start, monkeypatch):
    with pytest.raises(ConnectionError, match="found no cluster"):
        skate.init(address="auto")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setenv("SKATE_AUTH_TOKEN", "x" * 32)
    with pytest.raises(ConnectionError, match=r"No Skate head answered at 127\.0\.0\.1:1"):
        skate.init()
    with pytest.raises(ValueError, match="num_cpus describes a new cluster"):
        start()
    assert not skate.is_initialized()
    start(address="local")
    assert skate.get(echo.remote(1)) == 1


def test_a_store_larger_than_the_machine_is_refused(start):
    with pytest.raises(ValueError, match="object_store_memory is 100,000,000,000,000 bytes, but this machine"):
        start(object_store_memory=1e14)


def test_nodes_describes_this_machine(start):
    start(num_gpus=1, resources={"licence": 3}, object_store_memory=64 * MiB)
    (node,) = skate.nodes()
    totals = skate.cluster_resources()
    assert node["Alive"] is True
    assert node["NodeManagerHostname"] == socket.gethostname()
    assert node["Resources"] == totals
    expected = {"CPU": 2, "GPU": 1, "licence": 3, "object_store_memory": 64 * MiB}
    assert totals.items() >= (expected | {f"node:{node['NodeManagerAddress']}": 1}).items()
    assert all(type(amount) is float for amount in totals.values())
    assert 0 < totals["memory"] <= psutil.virtual_memory().total


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_default_cpus_follow_the_affinity(tmp_path):
    source = """
        import os, skate
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        skate.init()
        print(skate.cluster_resources()["CPU"])
    """
    assert float(run_script(tmp_path, source).stdout) == 1


def test_finalizers_that_use_skate_at_exit_neither_hang_nor_start_a_cluster(tmp_path):
    source = """
        import skate

        class Owner:
            def __init__(self):
                self.actor = skate.remote(type("Plain", (), {})).remote()
                self.ref = self.actor.__ray_ready__.remote()

            def __del__(self, skate=skate):
                skate.cancel(self.ref)
                skate.kill(self.actor)
                try:
                    skate.put(1)
                except skate.exceptions.RaySystemError:
                    print("refused")

        owner = Owner()
    """
    result = run_script(tmp_path, source, timeout=30)
    assert (result.stdout, result.stderr) == ("refused\n", "")


def test_finalizers_that_wait_can_run_at_any_point_of_a_get(tmp_path):
    source = """
        import contextlib, gc, skate
        echo = skate.remote(lambda value: value)

        class Cycle:
            def __del__(self):
                with contextlib.suppress(skate.exceptions.RaySystemError):  # on the thread that reads
                    skate.get(echo.remote(0))

        skate.get(echo.remote(0))
        for number in range(600):
            ref = echo.remote(number)
            gc.collect(0)
            gc.set_threshold(number % 30 + 2)
            cycle = Cycle()
            cycle.itself = cycle
            del cycle
            assert skate.get(ref) == number
            gc.set_threshold(700)
        gc.collect()
        print("done")
    """
    assert run_script(tmp_path, source, timeout=60).stdout == "done\n"
