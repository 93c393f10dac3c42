"""`skate status`."""

import re

from skate._cli.status import describe
from skate._engine import NodeInfo
from support import until


def test_it_adds_up_living_nodes_only():
    total = {"CPU": 4.0, "memory": 2.0**32, "node:10.0.0.1": 1.0}
    nodes = [
        NodeInfo("aa", True, "10.0.0.1", "first", total, {"CPU": 3.7, "memory": 2.0**32}),
        NodeInfo("bb", True, "10.0.0.2", "second", {"CPU": 2.0, "GPU": 1.0}, {}),
        NodeInfo("cc", False, "10.0.0.3", "third", {"CPU": 64.0}, {}),
    ]
    assert describe("10.0.0.1:6379", nodes, verbose=False) == [
        "Cluster at 10.0.0.1:6379: 2 alive, 1 dead",
        "",
        "NODE  ADDRESS   HOST    STATE  CPU    GPU",
        "aa    10.0.0.1  first   alive  0.3/4  0/0",
        "bb    10.0.0.2  second  alive  2/2    1/1",
        "cc    10.0.0.3  third   dead   -      -",
        "",
        "In use:",
        "  CPU     2.3/6",
        "  GPU     1/1",
        "  memory  0.00/4.00 GiB",
    ]
    assert describe("", nodes, verbose=True)[-3:] == ["In use on bb:", "  CPU  2/2", "  GPU  1/1"]


def test_it_shows_what_is_held_and_who_has_left(shell, other):
    address = shell.start_head()
    other.env["SKATE_AUTH_TOKEN"] = shell.skate("get-auth-token")
    other.skate("start", f"--address={address}", '--resources={"disk": 2}')
    shell.python("""
        import skate
        @skate.remote(lifetime="detached", name="holder", resources={"disk": 0.5})
        class Holder:
            def ping(self): ...
        skate.get(Holder.remote().ping.remote())
    """)
    until(lambda: re.search(r"disk +0.5/2\n", shell.skate("status")))
    other.skate("stop")
    other.env["RAY_ADDRESS"] = address
    until(lambda: f"Cluster at {address}: 1 alive, 1 dead" in other.skate("status"))
    assert "1 alive, 1 dead" in shell.skate("status"), "asking from afar must not count as a node"
