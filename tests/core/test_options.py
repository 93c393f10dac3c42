"""A mistake fails on the line that made it, and says what would have been right."""

import os

import numpy as np
import pytest

import skate
from probes import Counter, call, echo
from skate.runtime_env import RuntimeEnv


@pytest.fixture(autouse=True)
def ends_any_cluster(start):
    pass


@pytest.mark.parametrize(
    ("mistake", "nearest"),
    [
        (lambda: skate.init(num_cpu=1), "num_cpus"),
        (lambda: skate.init(object_store_mem=2**30), "object_store_memory"),
        (lambda: skate.init(runtime_env={"workingdir": "."}), "working_dir"),
        (lambda: skate.remote(num_gpu=1)(lambda: 0), "num_gpus"),
        (lambda: skate.remote(max_restart=1)(type("Plain", (), {})), "max_restarts"),
        (lambda: echo.options(max_retry=1), "max_retries"),
        (lambda: echo.options(timeout=1), "timeout_s"),
        (lambda: echo.options(max_task_retries=1), "max_retries"),
        (lambda: echo.options(runtime_env={"env_var": {}}), "env_vars"),
        (lambda: Counter.options(max_retries=1), "max_task_retries"),
        (lambda: Counter.options(life_time="detached"), "lifetime"),
        (lambda: skate.method(num_return=2), "num_returns"),
        (lambda: RuntimeEnv(pymodules=[]), "py_modules"),
    ],
)
def test_unknown_option_names_the_nearest(mistake, nearest):
    with pytest.raises(ValueError, match=f"Did you mean '{nearest}'"):
        mistake()
    assert not skate.is_initialized()


@pytest.mark.parametrize(
    ("target", "name", "value", "error"),
    [
        (skate.init, "num_cpus", -1, ValueError),
        (skate.init, "num_gpus", 0.5, ValueError),
        (skate.init, "object_store_memory", 100, ValueError),
        (skate.init, "memory_limit", "1GB", TypeError),
        (skate.init, "resources", {"GPU": 1}, ValueError),
        (skate.init, "logging_level", "loud", ValueError),
        (echo.options, "num_cpus", "2", TypeError),
        (echo.options, "num_cpus", float("nan"), ValueError),
        (echo.options, "num_cpus", 1e-6, ValueError),
        (echo.options, "num_gpus", 1.5, ValueError),
        (echo.options, "resources", {"CPU": 1}, ValueError),
        (echo.options, "resources", {"GPU": 1}, ValueError),
        (echo.options, "resources", ["disk"], TypeError),
        (echo.options, "num_returns", -1, ValueError),
        (echo.options, "num_returns", "dynamic", ValueError),
        (echo.options, "max_retries", -2, ValueError),
        (echo.options, "retry_exceptions", ["ValueError"], TypeError),
        (echo.options, "max_calls", 1, ValueError),
        (echo.options, "timeout_s", 0, ValueError),
        (echo.options, "max_restarts", 1, ValueError),
        (echo.options, "scheduling_strategy", "RANDOM", ValueError),
        (echo.options, "_generator_backpressure_num_objects", 2, ValueError),
        (Counter.options, "name", "", ValueError),
        (Counter.options, "lifetime", "forever", ValueError),
        (Counter.options, "max_concurrency", 0, ValueError),
        (Counter.options, "concurrency_groups", {"io": 0}, ValueError),
        (Counter.options, "num_returns", 2, ValueError),
        (RuntimeEnv, "env_vars", {"PORT": 80}, TypeError),
        (RuntimeEnv, "working_dir", "s3://bucket/code.zip", ValueError),
        (RuntimeEnv, "worker_process_setup_hook", 3, TypeError),
    ],
)
def test_bad_value_names_its_option(target, name, value, error):
    with pytest.raises(error, match=name):
        target(**{name: value})
    assert not skate.is_initialized()


@pytest.mark.parametrize("key", ["conda", "container", "image_uri", "java_jars", "nsight"])
def test_unsupported_runtime_env_is_refused(key):
    with pytest.raises(ValueError, match=f"not support.*{key}"):
        echo.options(runtime_env={key: "something"})


def test_wrong_arguments_fail_at_the_call(cluster):
    with pytest.raises(TypeError, match=r"echo.*too many"):
        echo.remote(1, 2)
    with pytest.raises(TypeError, match="Did you mean 'value'"):
        echo.remote(valeu=1)
    with pytest.raises(TypeError, match="Counter"):
        Counter.remote(1, 2)
    counter = Counter.remote()
    with pytest.raises(TypeError, match="gate"):
        counter.hold.remote()
    with pytest.raises(AttributeError, match="Did you mean 'add'"):
        counter.ad.remote()
    assert skate.get(counter.add.remote()) == 1


def test_calling_directly_points_to_remote(cluster):
    for target in (echo, Counter, Counter.remote().add):
        with pytest.raises(TypeError, match=r"\.remote\("):
            target()


def test_verbs_reject_what_is_not_theirs(cluster):
    ref, counter = skate.put(1), Counter.remote()
    with pytest.raises(ValueError, match="tuple"):
        skate.get((ref, ref))
    with pytest.raises(TypeError, match="item 1"):
        skate.get([ref, 2])
    with pytest.raises(ValueError, match="timeout"):
        skate.get(ref, timeout=-1)
    with pytest.raises(TypeError, match="ObjectRef"):
        skate.put(ref)
    with pytest.raises(ValueError, match="cancel"):
        skate.kill(ref)
    with pytest.raises(TypeError, match="kill"):
        skate.cancel(counter)


def test_get_if_exists_needs_a_name():
    with pytest.raises(ValueError, match="name"):
        Counter.options(get_if_exists=True).remote()


def test_dag_graphs_are_refused():
    for target in (echo, Counter):
        with pytest.raises(NotImplementedError, match="dag"):
            target.bind()


def test_options_keep_the_values_that_they_were_given(cluster):
    runtime_env, variants = {"env_vars": {}}, []
    for name in "ab":
        runtime_env["env_vars"]["NAME"] = name
        variants.append(call.options(runtime_env=runtime_env))
    assert skate.get([variant.remote(os.getenv, "NAME") for variant in variants]) == ["a", "b"]


def test_names_may_come_from_numpy_but_must_be_unicode(cluster):
    (name,) = np.array(["from an array"])
    actor = Counter.options(name=name, max_pending_calls=-1).remote(5)
    assert skate.get([actor.add.remote(), skate.get_actor(name).add.remote()]) == [6, 7]
    with pytest.raises(ValueError, match="Unicode"):
        Counter.options(name="\udcff")
