"""When the folder that a program started in is deleted, what fails for that reason names the folder."""

import os

import pytest

import skate
from probes import call
from skate.exceptions import WorkerCrashedError


def test_errors_and_crashes_name_it_and_other_work_goes_on(start, tmp_path, monkeypatch):
    (folder := tmp_path / "launchpad").mkdir()
    monkeypatch.chdir(folder)
    start()
    skate.get(call.remote(os.getcwd))
    folder.rmdir()
    named = f"{folder}, has been deleted"
    for task in (skate.remote(os.getcwd), skate.remote(os.getcwd, runtime_env={"env_vars": {"TZ": "UTC"}})):
        with pytest.raises(FileNotFoundError, match=named):
            skate.get(task.remote())
    with pytest.raises(WorkerCrashedError, match=named):
        skate.get(skate.remote(os._exit, max_retries=0).remote(2))
    assert skate.get(skate.remote(abs, max_calls=1).remote(-2)) == 2
    skate.shutdown()
    with pytest.raises(FileNotFoundError, match=named):
        start()
