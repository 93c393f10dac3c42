"""Neither the network nor the machine's other users can reach a private cluster."""

import os
import stat
from pathlib import Path

import psutil
import pytest

import skate
from probes import Counter, MiB, call, descendants


def use_everything():
    """Return what must be kept for the actor and the spilled objects to live."""
    actor, refs = Counter.remote(), [skate.put(bytes(MiB)) for _ in range(8)]
    skate.get([actor.call.remote(print, "logged"), call.remote(len, refs[-1])])
    return actor, refs


def test_no_process_has_a_network_or_abstract_socket(start):
    driver = psutil.Process()
    earlier_processes, earlier_sockets = set(descendants()), set(driver.net_connections("all"))
    start(object_store_memory=4 * MiB)
    _kept = use_everything()
    processes = set(descendants()) - earlier_processes
    assert len(processes) >= 3
    for process in [driver, *processes]:
        assert set(process.net_connections("inet")) <= earlier_sockets
        # Abstract sockets have no file, and so no permissions.
        assert not [link for link in process.net_connections("unix") if link.laddr.startswith(("@", "\0"))]


@pytest.fixture
def generous_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


@pytest.mark.usefixtures("generous_umask")
@pytest.mark.parametrize("arena", [None, "file"])
def test_files_are_the_owners_alone_whatever_the_umask(start, tmp_path, monkeypatch, arena):
    if arena:
        monkeypatch.setenv("SKATE_ARENA", arena)
    session = Path(start(_temp_dir=tmp_path, object_store_memory=4 * MiB)["session_dir"])
    _kept = use_everything()
    assert session.parent == tmp_path / f"skate-{os.getuid()}"
    shared = [path for path in tmp_path.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert shared == []


def test_tasks_create_files_with_the_drivers_umask(start, generous_umask):
    start()
    assert skate.get(call.remote(os.umask, 0)) == 0
