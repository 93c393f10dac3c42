"""Jobs end with their head, and their records do not."""

import contextlib
import os
import signal
import sqlite3

import pytest

from jobs.heads import Head, free_port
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


def test_records_from_a_later_schema_are_left_alone(machine):
    port = free_port()
    path = machine / f"skate-{os.getuid()}/jobs/{port}/jobs.sqlite3"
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
