import os

import cloudpickle
import pytest

import skate
import support

# Before Arrow makes any S3 client, here or in a worker: it would otherwise ask a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

from data import datasets
from skate.data import DataContext


@pytest.fixture(autouse=True, scope="module")
def _helpers_travel_by_value(request):
    for module in (support, datasets, request.module):
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in (support, datasets):
        cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(scope="module")
def shared():
    """One cluster for a module's tests."""
    skate.init(num_cpus=2, num_gpus=0)
    yield
    skate.shutdown()


@pytest.fixture(autouse=True)
def context():
    """Settings that last for one test."""
    yield (current := DataContext.get_current())
    current.target_max_block_size = DataContext().target_max_block_size
