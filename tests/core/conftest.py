import pytest

from probes import Gate, Journal


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
