"""Ways to steer and watch tasks from outside Skate, and the small tasks that many tests share."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time

import psutil

import skate
from support import is_gone, until

MiB = 2**20


class Journal:
    """A list that any process can append to, and that survives the writer's death."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def write(self, entry=None):
        """Return how many entries there now are."""
        with open(self.path, "ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")
        return self.path.read_bytes().count(b"\n")

    def read(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    def wait_for(self, count):
        until(lambda: len(self.read()) >= count)
        return self.read()


class Gate:
    """Holds tasks in the middle of their run until the test opens it."""

    def __init__(self, folder):
        folder.mkdir()
        self._arrivals = Journal(folder / "arrivals")
        self._opened = folder / "open"

    def hold(self):
        self._arrivals.write(os.getpid())
        while not self._opened.exists():
            time.sleep(0.005)

    async def hold_async(self):
        import asyncio  # only here, or every node would start a second fork server to preload it

        self._arrivals.write(os.getpid())
        while not self._opened.exists():
            await asyncio.sleep(0.005)

    def arrivals(self, at_least=0):
        """The process ids of those that have come, once there are enough."""
        return self._arrivals.wait_for(at_least)

    def open(self):
        self._opened.touch()


@skate.remote
def echo(value=None):
    return value


@skate.remote
def call(function, *args):
    return function(*args)


@skate.remote
def fail(message="it broke"):
    raise ValueError(message)


@skate.remote
def held(gate, value=None):
    gate.hold()
    return value


@skate.remote
class Counter:
    def __init__(self, value=0):
        self.value = value

    def add(self, amount=1):
        self.value += amount
        return self.value

    def pid(self):
        return os.getpid()

    def call(self, function, *args):
        return function(*args)

    def hold(self, gate):
        gate.hold()
        return self.value


def stays_pending(*refs):
    """Whether none of the refs resolves in many times as long as a task takes."""
    return not skate.wait(list(refs), timeout=0.3)[0]


def free(resource):
    return skate.available_resources().get(resource, 0)


def stored_bytes():
    return skate.cluster_resources()["object_store_memory"] - free("object_store_memory")


def descendants(pid=None):
    """The living processes below this one."""
    return [child for child in psutil.Process(pid).children(recursive=True) if not is_gone(child.pid)]


def node_process():
    """The driver's only child that has children."""
    skate.get(echo.remote())
    (node,) = [child for child in psutil.Process().children() if child.children()]
    return node


@contextlib.contextmanager
def running_script(folder, source, *args):
    """Start `source` as a program in a session of its own, and yield the process while it runs."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, "-u", script, *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
