import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import skate
from skate.util.joblib import register_ray
from support import until

pytestmark = pytest.mark.conformance

joblib = pytest.importorskip("joblib")


@pytest.fixture(autouse=True)
def registered():
    register_ray()


def test_registering_starts_nothing():
    with joblib.parallel_config("ray"):
        assert not skate.is_initialized()


@pytest.mark.parametrize("return_as", ["list", "generator"])
def test_results_keep_their_order(either, return_as):
    parallel = joblib.Parallel(backend="skate", return_as=return_as)
    assert list(parallel(joblib.delayed(abs)(-number) for number in range(200))) == list(range(200))


def test_work_runs_in_tasks_with_the_given_options(cluster):
    def where():
        return os.getpid(), skate.get_runtime_context().get_assigned_resources()

    with joblib.parallel_config("ray", ray_remote_args={"num_cpus": 0.5}):
        assert joblib.effective_n_jobs(-1) == 2
        [(pid, resources)] = joblib.Parallel()([joblib.delayed(where)()])
    assert pid != os.getpid()
    assert resources == {"CPU": 0.5}


def nap(started, seconds):
    """One that is going to fail first waits for another to be asleep."""
    if seconds < 0:
        until(started.exists)
    started.touch()
    time.sleep(seconds)


@pytest.mark.parametrize(
    "naps",
    [(100, -1), pytest.param((100, -1, 100), marks=pytest.mark.not_on_ray("a cancel may be lost as its task starts"))],
)
def test_an_error_stops_the_other_tasks(cluster, tmp_path, naps):
    with joblib.Parallel(backend="ray") as parallel:
        with pytest.raises(ValueError, match="non-negative"):
            parallel(joblib.delayed(nap)(tmp_path / "started", seconds) for seconds in naps)
        until(lambda: skate.available_resources().get("CPU") == 2)
        assert parallel([joblib.delayed(abs)(-1)]) == [1]


@pytest.mark.not_on_ray("a cancel may be lost as its task starts")
def test_a_call_that_another_thread_is_starting_is_aborted_too(cluster):
    is_starting, has_aborted = threading.Event(), threading.Event()

    class SlowToSend:
        def __reduce__(self):
            is_starting.set()
            has_aborted.wait()
            return functools.partial, (time.sleep, 100)

    with joblib.parallel_config("ray"):
        backend, _ = joblib.parallel.get_active_backend()
    backend.configure(n_jobs=2)
    with ThreadPoolExecutor(1) as thread:
        submitted = thread.submit(backend.submit, SlowToSend())
        is_starting.wait()
        backend.abort_everything()
        has_aborted.set()
    assert isinstance(submitted.result().exception(timeout=20), skate.exceptions.TaskCancelledError)


def test_joblib_hears_nothing_of_calls_that_it_aborted(cluster, tmp_path):
    """It would take a late one for a failure of its next run, and return an empty list."""
    heard, ended = [], threading.Event()
    with joblib.parallel_config("ray"):
        backend, _ = joblib.parallel.get_active_backend()
    backend.configure(n_jobs=2)
    backend.submit(lambda: nap(tmp_path / "started", 100), heard.append).add_done_callback(lambda _: ended.set())
    until((tmp_path / "started").exists)
    backend.abort_everything()
    until(ended.is_set)
    assert not heard


def test_scikit_learn_gives_the_same_scores(cluster):
    pytest.importorskip("sklearn")
    from sklearn import datasets, model_selection, tree

    problem = tree.DecisionTreeClassifier(random_state=0), *datasets.load_iris(return_X_y=True)
    with joblib.parallel_backend("ray"):
        scores = model_selection.cross_val_score(*problem, n_jobs=-1)
    assert list(scores) == list(model_selection.cross_val_score(*problem))
