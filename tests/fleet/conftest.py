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
    defaults |= {"progress": False, "remember": False}
    return lambda table, **options: fleet.fit(table, folder, **defaults | options)


@pytest.fixture
def seen(fit):
    """The first `count` values that a model is given, and the first two times that it forecasts."""

    def seen(table, count=2, **options):
        frame = fit(table, models=shops.Echo(), horizon=count, windows=0, min_length=1, **options).predict()
        return frame["forecast"].tolist(), [str(time) for time in frame["day"][:2]]

    return seen
