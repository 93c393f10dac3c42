"""Jobs end with their head, and their records do not."""

import contextlib
import os
import shutil
import signal
import socket
import sqlite3
from pathlib import Path

import pytest

from jobs.heads import Head, free_port
from skate._jobs import storage
from skate._jobs.history import History
from skate.exceptions import RaySystemError
from support import is_gone, until

FAMILY = "trap '' TERM; setsid sh -c 'sleep 600 & echo $!' ; echo $$ ready; sleep 600"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.parametrize("victims", [["node"], ["server"], ["server", "node"]], ids="+".join)
def test_records_outlive_the_head_and_processes_do_not(victims, number):
    port = free_port()
    with Head(port, max_jobs=1) as head:
        done, _ = head.finish(head.submit("echo done"))
        running, queued = head.submit(FAMILY), head.submit("true")
        *pids, _ = head.wait_for(running, "ready").split()
        for victim in victims:
            os.kill(getattr(head, victim).pid, number)
        until(lambda: all(map(is_gone, [*map(int, pids), head.server.pid])))
    with Head(port) as head:
        assert head.finish(done.submission_id) == (done, "done\n")
        for id in (running, queued):
            details = head.client.get_job_info(id)
            assert details.status == "FAILED"
            assert "head stopped" in details.message
        assert "ready" in head.client.get_job_logs(running)
        assert head.output("echo new") == "new\n"


def store_as_the_first_release_did(temp_dir, port, log):
    (folder := temp_dir / f"skate-{os.getuid()}/jobs/{port}").joinpath("logs").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "formats/1/jobs.sqlite", folder / "jobs.sqlite3")
    (folder / "logs/1.log").write_text(log)
    return folder


def test_the_first_releases_records_are_found_and_then_outlast_a_reboot(machine, tmp_path):
    port = free_port()
    store_as_the_first_release_did(machine, port, "old\n")
    with Head(port) as head:
        head.output("echo saved >model; echo new", submission_id="new", runtime_env={"working_dir": tmp_path})
    shutil.rmtree(machine / f"skate-{os.getuid()}")  # as a reboot does
    with Head(port) as head:
        logs = {job.submission_id: head.client.get_job_logs(job.submission_id) for job in head.client.list_jobs()}
        assert logs == {"nightly": "old\n", "new": "new\n"}
        assert [Path(one.path, "model").read_text() for one in head.client.get_job_outputs("new")] == ["saved\n"]
        assert head.client.get_job_outputs("nightly") == [] and head.client.delete_job("nightly")


def test_older_records_join_newer_ones_of_the_same_id(machine):
    port = free_port()
    with Head(port) as head:
        head.output("echo new", submission_id="nightly")
    store_as_the_first_release_did(machine, port, "old\n")
    with Head(port) as head:
        assert [head.client.get_job_logs(id) for id in ("nightly", "nightly+")] == ["new\n", "old\n"]


def test_older_records_stay_in_a_temp_dir_that_was_chosen_for_them(tmp_path):
    folder = store_as_the_first_release_did(tmp_path, 1, "old\n")
    assert storage.claim("1", str(tmp_path)) == str(folder)


def test_heads_of_two_machines_may_share_a_home_folder_and_a_port(machine, monkeypatch):
    first = storage.claim("2", None)
    monkeypatch.setattr(socket, "gethostname", lambda: "other")
    assert (first, storage.claim("2", None)) == (f"{machine}/.skate/jobs/2", f"{machine}/.skate/jobs/2-other")


def test_a_folder_that_cannot_hold_records_is_named_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SKATE_STATE_DIR", str(tmp_path / "file"))
    with pytest.raises(RaySystemError, match=r"Cannot keep job records in .*file.*Set SKATE_STATE_DIR"):
        storage.claim("3", None)


def test_records_from_a_later_schema_are_left_alone(machine):
    port = free_port()
    path = machine / f".skate/jobs/{port}/jobs.sqlite3"
    path.parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(RaySystemError, match="schema version 99"):
        Head(port)
    assert path.read_bytes() == before


def test_damaged_records_are_named(tmp_path):
    (tmp_path / "jobs.sqlite3").write_text("This is no database, though it is long enough to be taken for one." * 9)
    with pytest.raises(RaySystemError, match=f"Cannot read the job records in {tmp_path}"):
        History(str(tmp_path / "jobs.sqlite3"))
