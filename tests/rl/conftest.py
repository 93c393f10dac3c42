import contextlib

import cloudpickle
import pytest

import skate
import support
from rl import toys


@pytest.fixture(autouse=True, scope="module")
def _helpers_travel_by_value(request):
    for module in (support, toys, request.module):
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in (support, toys):
        cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(autouse=True)
def _results_stay_in_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr("skate.rl._tensorboard._HOME", str(tmp_path / "ray_results"))


@pytest.fixture(scope="module")
def shared():
    """One cluster of two CPUs for a module's tests. Its workers fork with torch loaded."""
    skate.init(num_cpus=2, num_gpus=0)
    yield
    skate.shutdown()


@pytest.fixture
def build():
    """Call it as `toys.config`. The algorithm ends with the test."""
    with contextlib.ExitStack() as algorithms:
        yield lambda *args, **options: algorithms.enter_context(toys.config(*args, **options).build_algo())
