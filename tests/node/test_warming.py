"""A fork server imports what workers use only when a CPU is spare, or when it would have saved a worker the trouble."""

import pytest

from support import run_script

# It is a script because the node also warms whatever its driver has imported.
BUSY = """
import time
import psutil, skate

@skate.remote(num_cpus=1)
class Importer:
    def load(self):
        __import__("numpy")
        time.sleep(0.3)

def is_warming():
    (node,) = psutil.Process().children()
    return any("numpy" in server.cmdline() for server in node.children())

skate.init(num_cpus=1, num_gpus=0)
importer = Importer.remote()
for _ in range(3):
    skate.get(importer.load.remote())
assert not is_warming()
{event}
while not is_warming():
    time.sleep(0.02)
"""


@pytest.mark.parametrize("event", ["skate.kill(importer)", "other = Importer.options(num_cpus=0).remote()"])
def test_a_busy_node_warms_no_server_until_a_cpu_is_free_or_a_worker_starts(tmp_path, event):
    run_script(tmp_path, BUSY.format(event=event), timeout=60)


# `torch._dynamo` imports asyncio. The loop outlasts several of the node's ticks, at each of which it may warm a server.
BROUGHT_ALONG = """
import sys, time
import psutil, skate

@skate.remote(max_calls=1)
def is_warm():
    return "torch._dynamo" in sys.modules

def servers():
    (node,) = psutil.Process().children()
    return [server.cmdline() for server in node.children()]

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
    run_script(tmp_path, BROUGHT_ALONG, timeout=120)
