"""Ways for a test to watch and hold up replicas, and to load and probe the proxy."""

import asyncio
import collections
import contextlib
import http.client
import os
import socket
import threading
import time
from urllib.parse import urlsplit

import skate
from skate import serve

QUIET = {"enable_access_log": False}


class Notes:
    """Named lists of lines in a folder, which every process can add to and wait for."""

    def __init__(self, folder):
        self._folder = folder

    def add(self, name, line=None):
        with open(self._folder / name, "a") as file:
            file.write(f"{os.getpid() if line is None else line}\n")

    def clear(self, name):
        (self._folder / name).unlink()

    def __getitem__(self, name):
        path = self._folder / name
        return path.read_text().splitlines() if path.exists() else []

    def wait(self, name, count=1):
        deadline = time.monotonic() + 60
        while len(lines := self[name]) < count:
            assert time.monotonic() < deadline, f"{name} has only {lines}"
            time.sleep(0.005)
        return lines

    async def arrival(self, name):
        while not self[name]:
            await asyncio.sleep(0.005)


def address(url=None):
    parts = urlsplit(url or serve.get_url())
    return parts.hostname, parts.port


def fetch(path="/", body=None, headers=None, url=None):
    """Return the status and text of one request on a new connection."""
    with contextlib.closing(http.client.HTTPConnection(*address(url), timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def connect(data=b"", url=None):
    connection = socket.create_connection(address(url), timeout=30)
    connection.sendall(data)
    return connection


def read_all(connection):
    """All that arrives until the proxy ends the connection."""
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            received += piece
    return received


class Load:
    """Clients that make one request after another, for the length of a `with` block."""

    def __init__(self, path="/", clients=4, url=None):
        self._path, self._address = path, address(url)
        self.replies, self._texts = [], []
        self._is_over = False
        self._threads = [threading.Thread(target=self._run) for _ in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.go_on()
        return self

    def __exit__(self, *exception):
        self._is_over = True
        for thread in self._threads:
            thread.join()

    def go_on(self, count=30):
        """Wait for this many replies to requests that are made from now on, and return their texts."""
        texts = self._texts = []
        deadline = time.monotonic() + 60
        while len(texts) < count:
            assert time.monotonic() < deadline, "the requests have stopped"
            time.sleep(0.005)
        return set(texts[:count])

    @property
    def statuses(self):
        return collections.Counter(status for status, _ in self.replies)

    def _run(self):
        with contextlib.closing(http.client.HTTPConnection(*self._address, timeout=60)) as connection:
            while not self._is_over:
                texts = self._texts
                try:
                    connection.request("GET", self._path)
                    reply = connection.getresponse()
                    status, text = reply.status, reply.read().decode()
                except (OSError, http.client.HTTPException) as error:
                    status, text = type(error).__name__, ""
                    connection.close()
                    time.sleep(0.01)
                self.replies.append((status, text))
                texts.append(text)


def deployment_status(name, app="default"):
    return serve.status().applications[app].deployments[name]


def running(name, app="default"):
    return deployment_status(name, app).replica_states.get("RUNNING", 0)


def actor_names():
    return [one["name"] for one in skate.util.list_named_actors(all_namespaces=True) if one["namespace"] == "serve"]


def pid_of(prefix):
    """Of one of Serve's own actors."""
    name = next(name for name in actor_names() if name.startswith(prefix))
    return skate.get(skate.get_actor(name, "serve").__ray_call__.remote(lambda _: os.getpid()))


def metric(name, **labels):
    """The sum of the samples that have these labels."""
    from prometheus_client.parser import text_string_to_metric_families

    samples = (one for family in text_string_to_metric_families(fetch("/-/metrics")[1]) for one in family.samples)
    return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())


def shorten_grace(short_s=0.1, long_s=60):
    """Call it in a replica."""
    from skate.serve import _grace

    _grace.SHORT_S, _grace.LONG_S = short_s, long_s
