import pytest

from jobs.heads import Head, own_machine


@pytest.fixture(scope="module", autouse=True)
def machine(tmp_path_factory):
    with own_machine(folder := tmp_path_factory.mktemp("machine")):
        yield folder


@pytest.fixture(scope="module")
def head(machine):
    """Shared by a module's tests."""
    with Head() as head:
        yield head
