import pytest


@pytest.fixture(
    params=["processes", pytest.param("local_mode", marks=pytest.mark.not_on_ray("it is an engine of its own"))]
)
def start_either(request, start):
    """Like `start`, once for each engine."""
    return lambda **options: start(**options) if request.param == "processes" else start(local_mode=True, **options)


@pytest.fixture
def either(start_either):
    return start_either()
