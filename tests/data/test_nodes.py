"""Datasets on two nodes, one of which may die."""

import collections

import numpy as np
import pytest

import skate
from data.datasets import column, here
from skate import data
from skate.cluster_utils import Cluster

ROWS = 2**17


@pytest.fixture
def nodes():
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 2}) as cluster:
        cluster.add_node(num_cpus=2, resources={"far": 9})
        with skate.init(cluster.address):
            yield cluster


def placed(name):
    return lambda batch: batch | {name: np.full(len(batch["id"]), here()[:8])}


def kill_the_far_node(nodes):
    nodes.remove_node(nodes.list_all_nodes()[-1], allow_graceful=False)
    nodes.add_node(num_cpus=2, resources={"far": 9})


def test_work_goes_to_the_node_that_holds_its_block(nodes):
    ds = data.range(ROWS, override_num_blocks=2).map_batches(placed("made"), resources={"far": 1}).materialize()
    pairs = ds.map_reduce(lambda row: [((row["made"], here()[:8]), 1)], lambda key, values: sum(values))
    assert pairs.take_all() == [{"key": (nodes.list_all_nodes()[-1].node_id[:8],) * 2, "value": ROWS}]


def test_a_shuffle_crosses_nodes(nodes):
    far = data.range(ROWS).map_batches(placed("made"), resources={"far": 1})
    both = far.union(data.range(ROWS).map_batches(placed("made"))).sort("id")
    assert column(both) == [at // 2 for at in range(2 * ROWS)]
    assert len(both.unique("made")) == 2


def test_the_blocks_of_a_dead_node_are_made_again(nodes, tmp_path):
    ds = data.range(ROWS, override_num_blocks=4).random_shuffle(seed=3)
    expected = column(ds)
    ds = ds.map_batches(placed("made"), resources={"far": 1}).materialize()
    kill_the_far_node(nodes)
    ds.write_parquet(tmp_path)
    assert column(data.read_parquet(tmp_path)) == expected == column(ds)


def test_a_node_dies_in_the_middle_of_a_stream(nodes):
    ds = data.range(8 * ROWS, override_num_blocks=32).map_batches(placed("made"), resources={"far": 1})
    seen, makers = [], collections.Counter()
    for at, batch in enumerate(ds.iter_batches(batch_size=None)):
        if at == 3:
            kill_the_far_node(nodes)
        seen.append(batch["id"])
        makers[batch["made"][0]] += 1
    np.testing.assert_array_equal(np.concatenate(seen), np.arange(8 * ROWS))
    assert len(makers) == 2


def test_a_local_path_is_used_only_on_the_drivers_node(nodes, tmp_path):
    data.range(ROWS).map_batches(placed("made"), resources={"far": 1}).write_parquet(f"local://{tmp_path}")
    ds = data.read_parquet(f"local://{tmp_path}").materialize()
    assert ds.count() == ROWS and "on 1 node" in ds.stats()


def test_a_local_path_works_on_a_head_without_cpus(tmp_path):
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as cluster:
        cluster.add_node(num_cpus=2)
        with skate.init(cluster.address):
            data.range(100).write_csv(f"local://{tmp_path}")
            assert column(data.read_csv(f"local://{tmp_path}").sort("id")) == list(range(100))
