"""A fork server imports what workers use only when a CPU is spare, or when it would have saved workers the trouble."""

import pytest

from support import run_script

SERVERS = """
import psutil

def servers():
    (node,) = psutil.Process().children()
    everyone = [process.info for process in psutil.process_iter(["pid", "ppid"])]
    return {process["pid"] for process in everyone if process["ppid"] == node.pid}
"""

# It is a script because the node also warms whatever its driver has imported.
BUSY = """
import time
import skate

@skate.remote(num_cpus=1)
class Importer:
    def load(self):
        __import__("numpy")
        time.sleep(0.3)

def is_warming():
    return servers() != first

skate.init(num_cpus=1, num_gpus=0)
first = servers()
importer, free = Importer.remote(), Importer.options(num_cpus=0)
for _ in range(9):
    skate.get(importer.load.remote())
assert not is_warming()
{event}
while not is_warming():
    time.sleep(0.02)
"""


@pytest.mark.parametrize("event", ["skate.kill(importer)", "more = [free.remote() for _ in range(4)]"])
def test_a_busy_node_warms_no_server_until_a_cpu_is_free_or_several_workers_start(tmp_path, event):
    run_script(tmp_path, SERVERS + BUSY.format(event=event), timeout=60)


WITH_A_GPU = """
import sys, time
import skate

@skate.remote(max_calls=1)
def has(module):
    return module in sys.modules

skate.init(num_cpus=2, num_gpus=1)
holder = skate.remote(num_gpus=1)(type("Holder", (), {"load": lambda self: __import__("numpy").pi})).remote()
for _ in range(2):
    skate.get(holder.load.remote())
import asyncio
while not skate.get(has.remote("asyncio")):
    time.sleep(0.1)
assert not skate.get(has.remote("numpy"))
"""


def test_no_server_imports_what_only_workers_with_gpus_use(tmp_path):
    run_script(tmp_path, WITH_A_GPU, timeout=60)


# `torch._dynamo` imports asyncio. The loop outlasts several of the node's ticks, at each of which it may warm a server.
BROUGHT_ALONG = """
import sys, time
import skate

@skate.remote(max_calls=1)
def is_warm():
    return "torch._dynamo" in sys.modules

skate.init(num_cpus=2, num_gpus=0)
skate.util.preload("torch")
while not skate.get(is_warm.remote()):
    time.sleep(0.1)
before = servers()
skate.util.preload("asyncio")
for _ in range(20):
    assert skate.get(is_warm.remote())
    assert servers() <= before
    time.sleep(0.05)
"""


@pytest.mark.torch
def test_no_server_is_warmed_for_a_module_that_another_brought_along(tmp_path):
    run_script(tmp_path, SERVERS + BROUGHT_ALONG, timeout=120)


# Each import of these stand-ins leaves a line.
NOTED = "open({log!r}, 'a').write(__name__ + '\\n')"

EARLY_WORKER = (
    SERVERS
    + """
import os, sys, time
import skate

@skate.remote(max_calls=1)
def look():
    return {"pandas", "sklearn"} & sys.modules.keys(), os.getppid()

skate.init(num_cpus=2, num_gpus=0)
Early = skate.remote(type("Early", (), {"server": lambda self: os.getppid()}))
early, other = Early.remote(), Early.remote()
(original,) = set(skate.get([early.server.remote(), other.server.remote()]))

def warmed(*modules):
    skate.util.preload(*modules)
    while not set(modules) <= (seen := skate.get(look.remote()))[0]:
        pass
    return seen[1]
"""
)


def run_with_stand_ins(tmp_path, program, **extra):
    for name in ("pandas", "sklearn"):
        (tmp_path / f"{name}.py").write_text(NOTED.format(log=str(tmp_path / "imports")) + "\n" + extra.get(name, ""))
    run_script(tmp_path, program, timeout=60, env={"PYTHONPATH": str(tmp_path)})
    return (tmp_path / "imports").read_text().split()


def test_a_replacement_imports_only_what_is_new_and_outlives_the_server_that_it_came_from(tmp_path):
    program = """
warmed("pandas")
latest = warmed("sklearn")
assert skate.get(early.server.remote()) == original
os.kill(original, 9)
while servers() != {latest}:
    time.sleep(0.02)
assert skate.get(look.remote()) == ({"pandas", "sklearn"}, latest)
"""
    assert run_with_stand_ins(tmp_path, EARLY_WORKER + program) == ["pandas", "sklearn"]


@pytest.mark.parametrize(
    "fault", ["import os; os._exit(3)", "import threading; threading.Timer(60, print).start()", "1 / 0"]
)
def test_a_package_that_cannot_be_preloaded_is_left_to_workers_and_tried_once(tmp_path, fault):
    program = """
skate.util.preload("pandas")
assert not skate.get([look.remote() for _ in range(4)])[-1][0]
latest = warmed("sklearn")
assert skate.get(look.remote()) == ({"sklearn"}, latest)
"""
    assert run_with_stand_ins(tmp_path, EARLY_WORKER + program, pandas=fault) == ["pandas", "sklearn"]


def test_a_server_that_has_been_copied_still_ends_what_its_workers_leave(tmp_path):
    program = """
import subprocess
warmed("pandas")
stray = skate.get(early.__ray_call__.remote(lambda self: subprocess.Popen(["sleep", "99"], start_new_session=True).pid))
skate.kill(early)
while psutil.pid_exists(stray):
    time.sleep(0.02)
assert skate.get(other.server.remote()) == original
"""
    run_with_stand_ins(tmp_path, EARLY_WORKER + program)


ELSEWHERE = """
import sys
import skate
from skate.cluster_utils import Cluster

@skate.remote(num_cpus=1)
class Looker:
    def look(self):
        return {"pandas", "sklearn"} & sys.modules.keys()

with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as nodes:
    nodes.add_node(num_cpus=3)
    nodes.add_node(num_cpus=0)
    skate.init(nodes.address)
    lookers = []
    for name in ("pandas", "sklearn"):
        skate.util.preload(name)
        lookers.append(Looker.remote())
        assert name in skate.get(lookers[-1].look.remote())
"""


def test_a_preload_reaches_the_nodes_that_start_the_jobs_workers_and_no_others(tmp_path):
    assert run_with_stand_ins(tmp_path, ELSEWHERE) == ["pandas", "sklearn"]


def test_a_worker_has_the_variables_that_a_package_sets_just_when_it_has_the_package(tmp_path):
    program = """
warmed("sklearn")

@skate.remote(max_calls=1)
def read():
    return "sklearn" in sys.modules, os.getenv("SET"), os.getenv("JE_ARROW_MALLOC_CONF")

assert skate.get(read.remote()) == (True, "on import", None)
assert skate.get(read.options(runtime_env={"env_vars": {"TZ": "UTC"}}).remote()) == (False, None, None)
assert skate.get(read.options(runtime_env={"env_vars": {"SET": "mine"}}).remote()) == (True, "mine", None)
"""
    run_with_stand_ins(tmp_path, EARLY_WORKER + program, sklearn="import os; os.environ.setdefault('SET', 'on import')")


@pytest.mark.torch
def test_a_workers_variables_hold_though_preloaded_packages_read_them_on_import(tmp_path):
    program = f"""
        import sys, tempfile
        import skate

        def reading(name, value, read):
            return skate.get(skate.remote(read).options(runtime_env={{"env_vars": {{name: value}}}}).remote())

        skate.init(num_cpus=2, num_gpus=0)
        skate.util.preload("torch", "sklearn")
        while not skate.get(skate.remote(max_calls=1)(lambda: "sklearn" in sys.modules).remote()):
            pass
        assert reading("TMPDIR", {str(tmp_path)!r}, lambda: tempfile.gettempdir()) == {str(tmp_path)!r}
        assert reading("JOBLIB_MULTIPROCESSING", "0", lambda: __import__("joblib").effective_n_jobs(2)) == 1
    """
    run_script(tmp_path, program, timeout=120)
