import contextlib
from typing import NamedTuple

import cloudpickle
import pytest

import support
from network import work
from network.machines import HEAD_PORT, Machine, Network, obstacle


class Three(NamedTuple):
    head: Machine
    left: Machine
    right: Machine
    address: str


@pytest.fixture(scope="session")
def _namespaces():
    if reason := obstacle():
        pytest.skip(reason)


@pytest.fixture
def network(_namespaces, tmp_path):
    for module in (support, work):
        cloudpickle.register_pickle_by_value(module)
    with contextlib.closing(Network(tmp_path)) as network:
        yield network
        for machine in network.machines:
            if machine.init.is_running():
                print(f"Logs of {machine.name}:\n{machine.logs()}")  # pytest shows them if the test failed
    for module in (support, work):
        cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture
def machines(network):
    """Three, with nothing running yet."""
    head, left, right = map(network.add, ("head", "left", "right"))
    return Three(head, left, right, f"{head.ip}:{HEAD_PORT}")


@pytest.fixture
def three(machines):
    """A head and two nodes, which find their own addresses."""
    assert f"skate start --address={machines.address}\n" in machines.head.start_node("--head", "--include-dashboard=0")
    for machine in (machines.left, machines.right):
        machine.start_node(f"--address={machines.address}")
    return machines
