"""A fork server imports what workers use only when a CPU is spare, or when it would have saved workers the trouble."""

import pytest

from support import run_script

SERVERS = """
import psutil

def servers():
    (node,) = psutil.Process().children()
    everyone = [process.info for process in psutil.process_iter(["ppid", "cmdline"], ad_value=[])]
    return [process["cmdline"] for process in everyone if process["ppid"] == node.pid]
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
    return any("numpy" in command for command in servers())

skate.init(num_cpus=1, num_gpus=0)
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
skate.util.preload("asyncio")
for _ in range(20):
    assert skate.get(is_warm.remote())
    assert not any("asyncio" in command for command in servers())
    time.sleep(0.05)
"""


@pytest.mark.torch
def test_no_server_is_warmed_for_a_module_that_another_brought_along(tmp_path):
    run_script(tmp_path, SERVERS + BROUGHT_ALONG, timeout=120)
