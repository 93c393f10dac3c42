import cloudpickle
import pytest
from hypothesis import HealthCheck, settings

import skate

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


@pytest.fixture
def cluster(start):
    return start()
