import pytest

import skate
from skate.cluster_utils import Cluster


@pytest.fixture
def nodes():
    """Three real nodes of one CPU each, with this process as a driver on the head. The others have "a" and "b"."""
    with Cluster(initialize_head=True) as cluster:
        cluster.a = cluster.add_node(resources={"a": 100})
        cluster.b = cluster.add_node(resources={"b": 100})
        skate.init(cluster.address, namespace="tests")
        yield cluster
