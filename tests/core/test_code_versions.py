"""A program runs one version of its own code, and its workers see the variables that it sees."""

import argparse
import importlib
import os
import sys

import pytest

import skate
from skate.cluster_utils import Cluster
from support import run_script


@pytest.fixture
def write_rate(tmp_path, monkeypatch):
    """Writes the module `tariff`, in a folder on the import path."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield lambda rate: (tmp_path / "tariff.py").write_text(f"RATE = {rate}\n")
    sys.modules.pop("tariff", None)


def rate():
    return importlib.import_module("tariff").RATE


def rates(**options):
    """From a worker that may have run before, from new ones, from a nested task and from a new actor."""

    @skate.remote(**options)
    class Reader:
        def read(self):
            return rate()

    fresh = skate.remote(rate, max_calls=1, **options)
    nested = skate.remote(lambda: skate.get(fresh.remote()), **options)
    refs = [skate.remote(rate, **options).remote(), fresh.remote(), fresh.remote(), nested.remote()]
    return set(skate.get([*refs, Reader.remote().read.remote()]))


def test_an_edit_counts_only_after_a_reload(write_rate, start):
    write_rate(3)
    tariff = importlib.import_module("tariff")
    write_rate(40)
    start()
    task = skate.remote(rate)
    assert rates() == {3} == {skate.get(task.remote())}
    write_rate("(")
    with pytest.raises(SyntaxError):
        importlib.reload(tariff)
    write_rate(500)
    assert rates() == {3}
    importlib.reload(tariff)
    write_rate(6000)
    assert rates() == {500} == {skate.get(task.remote())}


def test_a_module_that_only_workers_import_stays_as_the_first_found_it(write_rate, start):
    write_rate(3)
    start()
    assert rates() == {3}
    write_rate(40)
    assert rates() == {3}
    assert rate() == 40
    assert rates() == {40}


def test_a_new_module_or_an_idle_reload_keeps_the_workers(write_rate, start):
    start(num_cpus=1)
    task = skate.remote(os.getpid)
    pid = skate.get(task.remote())
    write_rate(3)
    importlib.reload(importlib.import_module("tariff"))
    assert skate.get(task.remote()) == pid


def test_a_reload_reaches_the_copy_of_a_working_dir(write_rate, start, tmp_path):
    write_rate(3)
    tariff = importlib.import_module("tariff")
    start(runtime_env={"working_dir": str(tmp_path)})
    write_rate(40)
    assert rates() == {3}
    importlib.reload(tariff)
    assert rates() == {40}


def test_a_task_may_reload_a_module_or_ask_for_a_version_of_its_own(write_rate, start):
    write_rate(3)
    assert rate() == 3
    start()
    write_rate(40)
    fresh = skate.remote(rate, max_calls=1, runtime_env={"env_vars": {"SKATE_CODE_VERSION": "second"}})
    assert skate.get(fresh.remote()) == 40
    write_rate(500)
    assert skate.get(fresh.remote()) == 40
    assert skate.get(skate.remote(lambda: importlib.reload(importlib.import_module("tariff")).RATE).remote()) == 500


def test_every_node_has_the_same_version_and_a_detached_actor_keeps_it(write_rate):
    @skate.remote
    class Service:
        def read(self):
            return rate(), skate.get(skate.remote(rate).remote())

    write_rate(3)
    with Cluster(initialize_head=True) as cluster:
        for name in "ab":
            cluster.add_node(resources={name: 10})
        with skate.init(cluster.address):
            assert rates(resources={"a": 1}) == {3}
            write_rate(40)
            assert rates(resources={"b": 1}) == {3}
            Service.options(name="service", namespace="all", lifetime="detached").remote()
        with skate.init(cluster.address):
            assert rates(resources={"a": 1}) == {40}
            assert skate.get(skate.get_actor("service", "all").read.remote()) == (3, 3)


def test_a_script_and_ipythons_autoreload(tmp_path):
    (tmp_path / "tariff.py").write_text("def rate():\n    return 3\n")
    script = """
        import os, pathlib, time
        from IPython.core.interactiveshell import InteractiveShell

        def run(cell):
            shell.run_cell(cell).raise_error()

        def edit(old, new):
            path = pathlib.Path("tariff.py")
            path.write_text(path.read_text().replace(old, new))
            os.utime(path, (time.time() + len(new),) * 2)

        shell = InteractiveShell.instance()
        run("import tariff, skate")
        edit("3", "40")
        run("task = skate.remote(lambda: tariff.rate())")
        run("assert skate.get(task.remote()) == tariff.rate() == 3")
        run("%load_ext autoreload\\n%autoreload 2")
        run("pass")
        edit("40", "500")
        run("assert skate.get(task.remote()) == tariff.rate() == 500")
    """
    run_script(tmp_path, script, env={"IPYTHONDIR": str(tmp_path / "ipython")})


SCALE = 2
SETTINGS = {"offset": 0}


def scaled(number):
    return SCALE * number + SETTINGS["offset"]


@pytest.mark.conformance
def test_tasks_and_new_actors_see_variables_as_they_are_at_the_call(cluster, monkeypatch):
    options = argparse.Namespace(extra=0)

    @skate.remote
    def task():
        return scaled(10) + options.extra

    @skate.remote
    class Actor:
        def read(self):
            return skate.get(task.remote())

    def seen():
        return set(skate.get([task.remote(), task.options(num_cpus=0).remote(), Actor.remote().read.remote()]))

    assert seen() == {20}
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert seen() == {30}
    monkeypatch.setitem(SETTINGS, "offset", 1)
    assert seen() == {31}
    options.extra = 100
    assert seen() == {131}
    monkeypatch.setitem(globals(), "scaled", lambda number: -number)
    assert seen() == {90}


def test_a_worker_keeps_its_own_globals_while_the_programs_are_unchanged(start):
    calls = []

    @skate.remote
    def count():
        calls.append(None)
        return len(calls)

    start(num_cpus=1)
    assert [skate.get(count.remote()) for _ in range(3)] == [1, 2, 3]


def test_the_source_of_an_excluded_module_is_not_sent(write_rate, start, tmp_path, monkeypatch):
    write_rate(3)
    assert rate() == 3
    start(runtime_env={"working_dir": str(tmp_path), "excludes": ["tariff.py"]})
    link, asked = skate._engine.current.link, []
    monkeypatch.setattr(link, "ask", lambda question, ask=link.ask: asked.append(question) or ask(question))
    skate.get(skate.remote(os.getpid).remote())
    paths = {os.path.basename(question.path) for question in asked if hasattr(question, "source")}
    assert "support.py" in paths and "tariff.py" not in paths
