"""What the tests of datasets share."""

import itertools
import os
import signal

import pyarrow as pa

import skate
from skate import data


def cut(table, rng):
    """The table as a dataset with random block boundaries, and some empty blocks."""
    bounds = sorted(rng.randint(0, len(table)) for _ in range(rng.randint(0, 5)))
    parts = itertools.pairwise([0, *bounds, len(table)])
    return data.from_arrow([table.slice(start, stop - start) for start, stop in parts])


def column(dataset, name="id"):
    return [row[name] for row in dataset.iter_rows()]


def block_sizes(dataset):
    return list(map(len, dataset.iter_batches(batch_size=None, batch_format="pyarrow")))


def whole(dataset):
    return pa.concat_tables(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def here():
    return skate.get_runtime_context().get_node_id()


def is_first(marker):
    """True once, across all processes."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(marker):
    if is_first(marker):
        os.kill(os.getpid(), signal.SIGKILL)


def is_idle():
    """Whether every resource, the store's memory included, is free."""
    free = skate.available_resources()
    return all(free.get(name, 0) >= amount for name, amount in skate.cluster_resources().items())


class Identity:
    def __call__(self, batch):
        return batch
