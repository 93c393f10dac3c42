from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

import skate
from serve import harness
from skate import serve

cloudpickle.register_pickle_by_value(harness)


@pytest.fixture(scope="module")
def served(request):
    """Serve on a cluster of two CPUs for the whole module, with the module's `HTTP_OPTIONS`."""
    cloudpickle.register_pickle_by_value(request.module)
    with skate.init(num_cpus=2, num_gpus=0):
        options = {"port": 0} | getattr(request.module, "HTTP_OPTIONS", {})
        serve.start(http_options=options, logging_config=harness.QUIET)
        yield serve.get_url()


@pytest.fixture
def url(served):
    """The same, and the test's default application is removed after it."""
    yield served
    serve.delete("default")


@pytest.fixture
def notes(tmp_path):
    return harness.Notes(tmp_path)


@pytest.fixture
def later():
    """Call it with a function and its arguments, for a future of the result."""
    pool = ThreadPoolExecutor(32)
    yield pool.submit
    pool.shutdown(wait=False)
