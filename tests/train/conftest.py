import pytest

import skate
import support
from train import training


@pytest.fixture(autouse=True, scope="module")
def _helpers_travel_by_value(request):
    with support.by_value(support, training, request.module):
        yield


@pytest.fixture(scope="module")
def shared():
    """One cluster for a module's tests. Importing torch first lets its workers fork with torch loaded."""
    import torch._dynamo  # noqa: F401

    skate.init(num_cpus=4, num_gpus=0)
    yield
    skate.shutdown()


@pytest.fixture
def fit(tmp_path):
    """Call it with a training function. The run's folder is `tmp_path / "run"`."""
    return lambda *args, **options: training.trainer(tmp_path, *args, **options).fit()
