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
