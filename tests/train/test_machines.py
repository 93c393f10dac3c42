"""Training on machines that share no disk and no loopback."""

import contextlib
import os
import socket
import time
from pathlib import Path

import psutil
import pytest

import skate
from network.machines import HEAD_PORT, Network, obstacle
from skate import train
from train.training import column, contents, descend, gather, report_files, trainer


@pytest.fixture
def network(tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.closing(Network(tmp_path)) as network:
        yield network


def listening():
    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def program():
    import threading

    def on_both():
        report_files({}, {socket.gethostname(): ""})
        return gather((sorted(contents(train.get_checkpoint())), listening(), os.path.exists(runs)))

    def stall_on_left(epoch, step):
        if (socket.gethostname(), epoch, step) == ("left", 2, 1):
            skate.util.kv.put("stalled", b"")
            time.sleep(100)

    skate.init("auto")
    runs, results = Path.home() / "runs", []
    spread = {"resources_per_worker": {"CPU": 2}}
    yield trainer(runs, on_both, name="both", **spread).fit().return_value
    yield trainer(runs, lambda: gather(listening()), name="one", placement_strategy="STRICT_PACK").fit().return_value

    run = trainer(runs, lambda: descend(4, stall_on_left), max_failures=1, **spread)
    thread = threading.Thread(target=lambda: results.append(run.fit()))
    thread.start()
    while skate.util.kv.get("stalled") is None:
        time.sleep(0.05)
    yield "stalled"
    thread.join()
    whole = trainer(runs, lambda: descend(4), name="whole", **spread).fit()
    yield results[0].return_value == (whole.return_value[0], 2), column(results[0], "epoch")


@pytest.mark.timeout(240)
def test_a_run_spans_machines_and_outlives_one(network):
    head, left, right = map(network.add, ("head", "left", "right"))
    head.start_node("--head", "--include-dashboard=0")
    left.start_node(f"--address={head.ip}:{HEAD_PORT}")
    steps = head.drive(program)
    assert next(steps) == [(["head", "left"], {head.ip}, True), (["head", "left"], {left.ip}, False)]
    assert next(steps) == [{"127.0.0.1"}] * 2
    assert next(steps) == "stalled"
    left.power_off()
    right.start_node(f"--address={head.ip}:{HEAD_PORT}")
    assert next(steps) == (True, [0, 1, 2, 3])
