import pytest

import support
from fleet import shops
from skate import fleet


@pytest.fixture(autouse=True, scope="module")
def _helpers_travel_by_value(request):
    with support.by_value(support, shops, request.module):
        yield


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "fleet"


@pytest.fixture
def fit(folder):
    """Call it with a table. By default it has `shops.sales`' columns, and a model that needs no library."""
    defaults = {"id": "shop", "time": "day", "target": "units", "models": shops.Drift(), "horizon": 3}
    return lambda table, **options: fleet.fit(table, folder, **defaults | {"progress": False} | options)
