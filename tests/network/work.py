"""The tasks and actors that the network tests place on their machines."""

import hashlib
import socket
import time

import numpy as np

import skate

LARGE = 24 * 2**20


def on(name):
    """The options that put work on the machine with this name."""
    return {"resources": {name: 1}}


def noise(seed, size=LARGE):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def digest(array):
    return hashlib.sha256(array).hexdigest()


def living():
    return sorted(node["NodeManagerHostname"] for node in skate.nodes() if node["Alive"])


def prefer(name):
    """The options for work that starts on this machine, and may move."""
    node = next(node["NodeID"] for node in skate.nodes() if node["NodeManagerHostname"] == name)
    return {"scheduling_strategy": skate.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=True)}


@skate.remote
def call(function, *arguments):
    return function(*arguments)


@skate.remote
class Log:
    def __init__(self):
        self.entries = []

    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries

    def host(self):
        return socket.gethostname()


def hang_on(name, log):
    """Note where it runs, and never finish on the machine with this name."""
    skate.get(log.add.remote(socket.gethostname()))
    if socket.gethostname() == name:
        time.sleep(1000)
    return socket.gethostname()
