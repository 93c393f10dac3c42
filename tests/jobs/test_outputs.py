"""What is written in a copy of a `working_dir` is kept, and its user is told where."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import skate
from jobs.heads import Head, free_port, project, skate_job
from skate._client import packages
from skate._cluster import copies, folders
from skate.cluster_utils import Cluster
from support import until

WRITES = """
    import os, pathlib, ray

    def write(name):
        pathlib.Path("results").mkdir(exist_ok=True)
        pathlib.Path("results", name).write_text(name)
        return os.path.abspath(f"results/{name}")

    class Writer:
        def write(self): return write("actor")

    ray.init()
    actor = ray.remote(Writer).options(resources={"far": 1}).remote()
    print(write("driver"), *ray.get([ray.remote(write).remote("task"), actor.write.remote()]))
"""


def files_in(*places):
    return sorted(str(path.relative_to(place)) for place in places for path in Path(place).rglob("*") if path.is_file())


def written_by(head, id):
    return files_in(*(output.path for output in head.client.get_job_outputs(id)))


def write(name):
    Path(name).write_text("kept")
    return os.path.abspath(name)


def test_files_of_the_command_and_of_its_workers_stay_until_the_job_is_deleted(head, machine, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SKATE_STATE_DIR", str(tmp_path / "far"))  # which the head cannot know of, as on another machine
        head.add_node(resources={"far": 1})
    runtime_env = project(tmp_path / "code", main=WRITES)
    printed = list(map(Path, head.output("python main.py", runtime_env=runtime_env, submission_id="a b").split()))
    assert [path.read_text() for path in printed] == ["driver", "task", "actor"]
    assert printed[0].is_relative_to(machine / ".skate") and printed[2].is_relative_to(tmp_path / "far")
    assert written_by(head, "a b") == ["results/actor", "results/driver", "results/task"]
    status = skate_job("status", "--address", head.url, "a b").stdout
    assert all(str(path.parents[1]) in status for path in printed)
    head.client.delete_job("a b")
    assert not any(path.parents[2].exists() for path in printed)


def test_a_job_that_fails_or_is_stopped_keeps_its_files_and_one_that_writes_none_has_none(head, tmp_path):
    runtime_env = project(tmp_path, edited="1", unchanged="1")
    failed = head.submit("printf 2 >edited.py; cp -p unchanged.py copied; exit 1", runtime_env=runtime_env)
    stopped = head.submit("touch saved; echo ready; sleep 600", runtime_env=runtime_env)
    idle = head.submit("python -c 'import edited'", runtime_env=runtime_env)
    head.wait_for(stopped, "ready")
    head.client.stop_job(stopped)
    assert [head.finish(id)[0].status for id in (failed, stopped, idle)] == ["FAILED", "STOPPED", "SUCCEEDED"]
    assert (written_by(head, failed), written_by(head, stopped)) == (["copied", "edited.py"], ["saved"])
    assert head.client.get_job_outputs(idle) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_files_outlast_the_head_and_the_pruning_of_its_folder(tmp_path, monkeypatch, number):
    with Head(port := free_port()) as head:
        id = head.submit("touch saved; echo ready; sleep 600", runtime_env=project(tmp_path, main=""))
        head.wait_for(id, "ready")
        os.kill(head.node.pid, number)
    os.utime(head.node.session_dir, (0, 0))
    monkeypatch.setattr(folders, "_FINISHED_RUNS_KEPT", 1)
    for _ in range(2):
        os.close(folders.make_session_dir(None)[1])
    assert not os.path.exists(head.node.session_dir)
    with Head(port) as head:
        assert written_by(head, id) == ["saved"]


def test_deleting_a_job_spares_the_folder_that_its_detached_actor_runs_in(head, tmp_path):
    source = """
        import os, ray
        class Keeper:
            def look(self): return os.listdir()
        ray.init(namespace="shop")
        ray.get(ray.remote(Keeper).options(name="keeper", lifetime="detached").remote().look.remote())
    """
    head.output("touch saved; python main.py", runtime_env=project(tmp_path, main=source), submission_id="deploy")
    head.client.delete_job("deploy")
    with skate.init(head.node.address, namespace="shop"):
        keeper = skate.get_actor("keeper")
        assert "main.py" in skate.get(keeper.look.remote())
        skate.kill(keeper)


def test_a_job_on_a_temporary_cluster_keeps_its_files(tmp_path):
    result = skate_job("submit", "--address=local", "--working-dir", tmp_path, "--", "touch saved")
    assert files_in(*re.findall(r"It has files in (.*), on ", result.stderr)) == ["saved"], result.stderr


def test_a_plain_program_is_told_where_its_tasks_files_are(machine, tmp_path, caplog):
    def run(address, name, **options):
        with skate.init(address, runtime_env=project(tmp_path, helper=""), log_to_driver=False, **options):
            path = skate.get(skate.remote(write).remote(name))
        (kept,) = re.findall(r"Those are in (.*), on ", caplog.text)
        caplog.clear()
        assert files_in(kept) == [name] and Path(kept).parent == machine / ".skate/outputs"
        assert Path(path).read_text() == "kept"

    run("local", "private", num_cpus=1)
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as nodes:
        nodes.add_node()
        run(nodes.address, "on another node")


def written_copy(session, code):
    folder = Path(session, "packages", "job")
    copy = folder / packages.stage("working_dir", Path(project(code, helper="")["working_dir"]), (), str(folder))
    write(copy / "model")
    return copy


def test_pruning_rescues_the_files_of_a_program_whose_node_was_killed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(folders, "_FINISHED_RUNS_KEPT", 1)
    session, lock = folders.make_session_dir(str(tmp_path))
    written_copy(session, tmp_path / "code")
    os.close(lock)
    until(lambda: os.close(folders.make_session_dir(str(tmp_path))[1]) or not os.path.exists(session))
    assert files_in(*re.findall(r"Those are in (.*), on ", capsys.readouterr().err)) == ["model"]


def test_files_are_kept_even_if_the_home_folder_cannot_take_them(tmp_path, monkeypatch):
    monkeypatch.setenv("SKATE_STATE_DIR", write(tmp_path / "a file"))
    written_copy(session := tmp_path / "root/session-1", tmp_path / "code")
    (kept,) = copies.release_all(str(session))["job"]
    shutil.rmtree(session)
    assert files_in(kept) == ["model"]


def test_a_link_to_a_shipped_file_still_leads_to_it(tmp_path):
    (source := tmp_path / "project").mkdir()
    for name in ("base.pt", "unused.pt"):
        (source / name).write_text(name)
    folder = tmp_path / "temp/session/packages/job"
    copy = folder / packages.stage("working_dir", source, (), str(folder))
    (copy / "latest.pt").symlink_to("base.pt")
    (kept,) = copies.release(str(folder))
    assert files_in(kept) == ["base.pt", "latest.pt"]
