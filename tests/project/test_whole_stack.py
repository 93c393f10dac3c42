"""The example that uses every library, on each kind of cluster."""

import re

import pytest

from skate.cluster_utils import Cluster
from support import output_of

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]


def check(nodes):
    output = output_of("examples/whole_stack.py")
    assert re.search(rf"569 rows on {nodes} node.*'lr': 0\.1.* (9[4-9]|100)\.\d% of 114", output, re.DOTALL), output


def test_on_one_machine():
    check(1)


def test_on_three_nodes(monkeypatch):
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as nodes:
        for _ in range(2):
            nodes.add_node(num_cpus=1)
        monkeypatch.setenv("SKATE_ADDRESS", nodes.address)
        check(3)


def test_on_ray(ray_cluster):
    ray_cluster.provide({"num_cpus": 2, "num_gpus": 0})
    check(1)
