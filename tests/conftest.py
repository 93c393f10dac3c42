import contextlib
import gc
import importlib.util
import inspect
import os
import signal
import tempfile
from pathlib import Path

import cloudpickle
import pytest
from hypothesis import HealthCheck, settings

import sandbox
import skate
from on_ray import RayCluster
from skate._client import engine
from skate._node.gpus import find_gpus
from skate._wire.launch import PRELOADABLE
from skate.cluster_utils import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests share the cores, so the threads of OpenMP and OpenBLAS must not spin while they wait.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
STARTUP = str(Path(__file__).parent / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))

# Job records, and what workers write in their working folders, would otherwise be kept in the real home folder.
_STATE = tempfile.TemporaryDirectory(prefix="skate-tests-", ignore_cleanup_errors=True)
os.environ["SKATE_STATE_DIR"] = _STATE.name

HAS_TORCH = importlib.util.find_spec("torch") is not None
collect_ignore = [] if HAS_TORCH else ["formats", "rl", "train", "tune/test_frameworks.py"]


IMPORTED_BY = {
    "data": ("asyncio", "numpy", "pandas", "pyarrow", "skate.data.dataset"),
    "fleet": (
        "asyncio",
        "numpy",
        "pandas",
        "pyarrow",
        "scipy.stats",
        "skate.data.dataset",
        "skate.fleet.models",
        "sklearn",
        "statsforecast.models",
    ),
    "rl": ("asyncio", "numpy", "skate.rl.algorithms", "skate.tune._runner", "torch"),
    "serve": ("asyncio", "skate.serve._replica.actor"),
    "train": ("asyncio", "numpy", "skate.train.torch", "torch", "torch._dynamo"),
    "tune": ("asyncio", "numpy", "skate.tune._runner"),
}


@contextlib.contextmanager
def preloading_for(request, source):
    """A node imports what its driver has, for seconds. This driver has everything, from collecting the other tests."""
    usual = IMPORTED_BY.get(request.path.parent.name, ())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "PRELOADABLE", [name for name in PRELOADABLE if name in usual or name in source])
        yield


@pytest.fixture(autouse=True, scope="module")
def _a_shared_cluster_preloads_what_its_module_uses(request):
    with preloading_for(request, request.path.read_text(encoding="utf-8")):
        yield


@pytest.fixture(autouse=True, scope="module")
def _a_module_leaves_no_cluster_running():
    """Otherwise the next module would fail in its place."""
    yield
    is_running = skate.is_initialized()
    skate.shutdown()
    assert not is_running, "a test of this module used Skate without a fixture that ends it"


@pytest.fixture(autouse=True)
def _a_tests_own_cluster_preloads_what_the_test_uses(request):
    with preloading_for(request, inspect.getsource(request.function)):
        yield


@pytest.fixture(autouse=True)
def _test_module_travels_by_value(request):
    """Workers cannot import a test module, so its functions and classes are sent to them, as a script's are."""
    cloudpickle.register_pickle_by_value(request.module)


def pytest_unconfigure():
    _STATE.cleanup()


def pytest_addoption(parser):
    parser.addoption("--two-nodes", action="store_true", help="give tests a cluster whose CPUs are on a second node")
    parser.addoption("--ray", action="store_true", help="run the conformance tests on Ray, as `make test-ray` does")


def pytest_collection_modifyitems(config, items):
    """A run is on one engine or the other."""

    def belongs(item):
        is_for_ray = "ray_cluster" in inspect.signature(item.function).parameters
        if not config.getoption("--ray"):
            return not is_for_ray
        is_shared = item.get_closest_marker("conformance") and "start" in item.fixturenames
        return is_for_ray or (is_shared and not item.get_closest_marker("not_on_ray"))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import a great deal, which the collector would otherwise go through again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_gpus(None)[0]:
        pytest.skip("it needs an NVIDIA GPU")
    if not HAS_TORCH and (item.get_closest_marker("torch") or item.get_closest_marker("gpu")):
        pytest.skip("torch is not installed")


@pytest.fixture
def sandboxed():
    """For a test that runs something in the benchmarks' sandbox."""
    if obstacle := sandbox.obstacle():
        pytest.skip(obstacle)


@pytest.fixture(scope="session")
def _shared_ray(request):
    if not request.config.getoption("--ray"):
        yield None
        return
    yield (shared := RayCluster())
    shared.stop()


@pytest.fixture
def ray_cluster(_shared_ray):
    """A test that names this runs only on Ray."""
    yield _shared_ray
    if _shared_ray is not None:
        _shared_ray.clean()


@pytest.fixture
def no_history(ray_cluster):
    """For a new cluster on Ray, where a shared one remembers removed groups and may still hold objects."""
    if ray_cluster is not None:
        ray_cluster.stop()


@pytest.fixture
def start(ray_cluster):
    """Call it with `init`'s options. The cluster has two CPUs unless told otherwise, and ends with the test."""
    init = skate.init if ray_cluster is None else ray_cluster.start
    yield lambda **options: init(**{"num_cpus": 2, "num_gpus": 0} | options)
    skate.shutdown()


@pytest.fixture(scope="module")
def shared():
    """One cluster for a module's tests."""
    with skate.init(num_cpus=2, num_gpus=0):
        yield


@pytest.fixture(scope="module")
def one_gpu():
    """One cluster with a real GPU for a module's tests."""
    with skate.init(num_cpus=4, num_gpus=1):
        yield


@pytest.fixture
def cluster(start, request):
    if not request.config.getoption("--two-nodes"):
        yield start()
        return
    if request.node.get_closest_marker("one_node"):
        pytest.skip("it is about private clusters")
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as nodes:
        nodes.add_node(num_cpus=2)
        yield skate.init(nodes.address)
