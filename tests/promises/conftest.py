import pytest

from probes import Gate, Journal


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
