import cloudpickle
import pytest
from hypothesis import HealthCheck, settings

import skate
from skate.cluster_utils import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _test_module_travels_by_value(request):
    """Workers cannot import a test module, so its functions and classes are sent to them, as a script's are."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture
def start():
    """Call it with `init`'s options. The cluster has two CPUs unless told otherwise, and ends with the test."""
    yield lambda **options: skate.init(**{"num_cpus": 2, "num_gpus": 0} | options)
    skate.shutdown()


def pytest_addoption(parser):
    parser.addoption("--two-nodes", action="store_true", help="give tests a cluster whose CPUs are on a second node")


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
