import pytest
from hypothesis import HealthCheck, settings

import skate

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture
def start():
    """Call it with `init`'s options. The cluster has two CPUs unless told otherwise, and ends with the test."""
    yield lambda **options: skate.init(**{"num_cpus": 2, "num_gpus": 0} | options)
    skate.shutdown()


@pytest.fixture
def cluster(start):
    return start()
