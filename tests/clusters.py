"""Work for tests on several nodes."""

import os
import time

import cloudpickle
import numpy as np

import skate
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

cloudpickle.register_pickle_by_value(__import__(__name__))


def here():
    return skate.get_runtime_context().get_node_id()


def on(node, soft=False):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft)}


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


@skate.remote
def where(*inputs):
    return here()


@skate.remote
def run(function, *args):
    return function(*args)


@skate.remote
def meet(folder, count):
    """Return this node's id once `count` of these are running at once."""
    (folder / str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return here()


@skate.remote
def array(number, *inputs):
    return np.full(400_000, float(number)) + sum(inputs)


@skate.remote
class Log:
    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        self.entries.append(entry)

    def read(self):
        return self.entries

    def run(self, function, *args):
        return function(*args)


def store_used():
    return skate.cluster_resources()["object_store_memory"] - skate.available_resources()["object_store_memory"]
