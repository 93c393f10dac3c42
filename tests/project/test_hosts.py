"""Skate works wherever Python is typed: a script without a main guard, a REPL and a notebook."""

import subprocess
import sys

import pytest
from jupyter_client.manager import KernelManager

from support import is_gone, run_script, until

# Blank lines end each block, as a REPL needs. The task's output could come between the arguments of a `print`.
PROGRAM = """
import skate
print("top level")
OFFSET = 100
class Point:
    def __init__(self, x):
        self.x = x

@skate.remote
def shift(point):
    print("in a task")
    return Point(point.x + OFFSET)

@skate.remote
class Keeper:
    def keep(self, point):
        return point

point = skate.get(Keeper.remote().keep.remote(shift.remote(Point(1))))
print(f"result {point.x} {type(point) is Point}")
"""


def check(output):
    assert output.count("top level") == 1
    assert output.count("in a task") == 1
    assert "result 101 True" in output


def test_a_script_needs_no_main_guard(tmp_path):
    check(run_script(tmp_path, PROGRAM).stdout)


@pytest.mark.parametrize("flags", [["-"], ["-i"], ["-c", PROGRAM]], ids=["stdin", "repl", "command"])
def test_code_that_has_no_file(tmp_path, flags):
    result = subprocess.run([sys.executable, *flags], input=PROGRAM, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0
    assert "Traceback" not in result.stderr
    check(result.stdout)


@pytest.fixture
def notebook(tmp_path, tmp_path_factory, monkeypatch):
    """A function that runs a cell in a new Jupyter kernel, and returns what the kernel showed meanwhile."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(transport="ipc", ip=str(tmp_path_factory.mktemp("k") / "s"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def run_cell(source):
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("evalue") or "")

        client.execute_interactive(source, timeout=60, output_hook=show)
        return "".join(shown)

    run_cell.kernel = manager
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        yield run_cell
    finally:
        client.stop_channels()
        if manager.has_kernel:
            manager.shutdown_kernel(now=True)


def test_a_notebook_runs_awaits_and_redefines_tasks(notebook):
    check(notebook(PROGRAM + "skate.shutdown()"))
    assert notebook("print(await skate.remote(lambda: OFFSET).remote())") == "100\n"
    for answer in ("first", "second"):
        notebook(f"@skate.remote\ndef edited():\n    return {answer!r}")
        assert notebook("print(skate.get(edited.remote()))") == f"{answer}\n"
    assert "ZeroDivisionError" in notebook("skate.get(skate.remote(lambda: 1 / 0).remote())")


def test_a_notebook_runs_ray_code_and_leaves_no_worker(notebook):
    notebook("import skate; skate.alias_ray()")
    cell = "import os, ray\nprint(*ray.get(ray.remote(lambda: (ray.__version__, os.getpid())).remote()))"
    version, worker = notebook(cell).split()
    assert version == "2.61.0"
    notebook.kernel.shutdown_kernel()
    until(lambda: is_gone(int(worker)))
