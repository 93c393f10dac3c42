import pytest


@pytest.fixture(params=["processes", "local_mode"])
def start_either(request, start):
    """Like `start`, once for each engine."""
    return lambda **options: start(local_mode=request.param == "local_mode", **options)


@pytest.fixture
def either(start_either):
    return start_either()
