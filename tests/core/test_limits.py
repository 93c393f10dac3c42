"""Large programs fit. Past a limit, the caller hears of it and the cluster lives on."""

import os
import time

import psutil
import pytest

import skate
from probes import Counter, MiB, call, echo
from skate._wire import limits
from skate.exceptions import RayError, RuntimeEnvSetupError, WorkerCrashedError
from support import run_script


@skate.remote
def total(*numbers):
    return sum(numbers)


def test_task_takes_ten_thousand_refs(cluster):
    assert skate.get(total.remote(*map(echo.remote, range(10_000)))) == sum(range(10_000))


def test_task_returns_ten_thousand_values(cluster):
    assert skate.get(echo.options(num_returns=10_000).remote(tuple(range(10_000)))) == list(range(10_000))


def test_value_may_be_larger_than_a_message(cluster):
    size = limits.FRAME_BYTES + MiB
    assert skate.get(call.remote(len, bytes(size))) == size


def test_many_objects_views_and_actors_fit_a_low_descriptor_limit(tmp_path):
    source = """
        import resource, numpy as np, skate
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        skate.init(num_cpus=2)

        @skate.remote
        class Idle:
            pass

        refs = [skate.put(number) for number in range(100_000)]
        large = skate.put(np.ones(40_000))
        views = [skate.get(large) for _ in range(500)]
        actors = [Idle.remote() for _ in range(100)]
        ready = skate.get([actor.__ray_ready__.remote() for actor in actors])
        print(skate.get(refs) == list(range(100_000)), sum(view[-1] for view in views), sum(ready))
    """
    assert run_script(tmp_path, source).stdout == "True 500.0 100\n"


def test_too_many_arguments_are_refused(cluster):
    ref = skate.put(1)
    with pytest.raises((ValueError, RayError), match=f"{limits.ARGUMENTS:,}"):
        skate.get(total.remote(*[ref] * (limits.ARGUMENTS + 1)))
    assert skate.get(total.remote(ref, ref)) == 2


def test_too_many_returns_are_refused():
    with pytest.raises(ValueError, match=f"{limits.RETURNS:,}"):
        echo.options(num_returns=limits.RETURNS + 1)


def test_tasks_that_hand_over_to_the_next_never_reach_the_nesting_limit(cluster):
    @skate.remote
    def descend(remaining):
        return descend.remote(remaining - 1) if remaining else "bottom"

    value = descend.remote(3 * limits.NESTING_DEPTH)
    while isinstance(value, skate.ObjectRef):
        value = skate.get(value)
    assert value == "bottom"


def test_oversized_working_dir_is_refused_with_the_remedy(cluster, tmp_path):
    with open(tmp_path / "weights.bin", "wb") as sparse:
        sparse.truncate(limits.PACKAGE_BYTES + 1)
    with pytest.raises((ValueError, RuntimeEnvSetupError), match="excludes"):
        skate.get(echo.options(runtime_env={"working_dir": str(tmp_path)}).remote())
    assert skate.get(echo.remote(1)) == 1


@pytest.mark.parametrize("garbage", [b"\xff\xff\xff\xff", b"\x00\x00\x00\x03abc"], ids=["too long", "not a message"])
def test_malformed_frame_ends_only_that_workers_link(cluster, garbage):
    def corrupt_own_link():
        for connection in psutil.Process().net_connections("unix"):
            if connection.fd > 2:
                os.write(connection.fd, garbage)
        time.sleep(1000)

    bystander = Counter.remote()
    assert skate.get(bystander.add.remote()) == 1
    with pytest.raises(WorkerCrashedError):
        skate.get(call.options(max_retries=0).remote(corrupt_own_link), timeout=20)
    assert skate.get([bystander.add.remote(), echo.remote(3)]) == [2, 3]
