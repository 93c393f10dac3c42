import os

import pytest

import support

# Before Arrow makes any S3 client, here or in a worker: it would otherwise ask a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

from data import datasets
from skate.data import DataContext


@pytest.fixture(autouse=True, scope="module")
def _helpers_travel_by_value(request):
    with support.by_value(support, datasets, request.module):
        yield


@pytest.fixture(autouse=True)
def context():
    """Settings that last for one test."""
    yield (current := DataContext.get_current())
    current.target_max_block_size = DataContext().target_max_block_size
