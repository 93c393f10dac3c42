import cloudpickle
import pytest

import skate
import support
from fleet import shops
from skate import fleet


@pytest.fixture(autouse=True, scope="module")
def _helpers_travel_by_value(request):
    for module in (support, shops, request.module):
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in (support, shops):
        cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(scope="module")
def shared():
    """One cluster for a module's tests."""
    skate.init(num_cpus=2, num_gpus=0)
    yield
    skate.shutdown()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "fleet"


@pytest.fixture
def fit(folder):
    """Call it with a table. By default it has `shops.sales`' columns, and a model that needs no library."""
    defaults = {"id": "shop", "time": "day", "target": "units", "models": shops.Drift(), "horizon": 3}
    return lambda table, **options: fleet.fit(table, folder, **defaults | {"progress": False} | options)
