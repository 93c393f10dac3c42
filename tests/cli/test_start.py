"""`skate start`, in the background and with --block."""

import json
import os
import re
import shlex
import signal
import sys
import urllib.request

import psutil
import pytest

from skate._cli import flags
from support import is_gone, until


def listening(shell):
    sockets = [one for process in shell.processes() for one in process.net_connections("tcp")]
    return sorted(f"{one.laddr.ip}:{one.laddr.port}" for one in sockets if one.status == psutil.CONN_LISTEN)


def test_the_printed_command_joins_and_programs_use_both_nodes(shell):
    printed = re.search(r"skate (start --address=\S+)", shell.skate("start", *shell.head_flags()))[1]
    sizes = ["--memory=3e9", "--object-store-memory=100000000"]
    shell.skate(*shlex.split(printed), "--num-cpus=3", '--resources={"disk": 2}', *sizes)
    program = """
        import json, skate
        skate.init()
        where = skate.remote(resources={"disk": 1})(lambda: skate.get_runtime_context().get_node_id())
        node = skate.get(where.remote())
        print(json.dumps(next(one["Resources"] for one in skate.nodes() if one["NodeID"] == node)))
    """
    resources = json.loads(shell.python(program).stdout)
    assert (resources["CPU"], resources["disk"], resources["memory"]) == (3, 2, 3e9)
    assert resources["object_store_memory"] == pytest.approx(1e8, rel=0.01)


def test_each_node_listens_on_its_one_port_whatever_rays_port_flags_say(shell, free_port):
    ignored = [*(f"{flag}=1" for flag in flags.IGNORED), *flags.IGNORED_SWITCHES]
    address = shell.start_head(*ignored)
    shell.skate("start", f"--address={address}", f"--node-manager-port={free_port}", *ignored)
    assert listening(shell) == sorted([address, f"127.0.0.1:{free_port}"])


def test_a_head_with_its_own_temp_dir_is_still_found(shell):
    shell.start_head(f"--temp-dir={shell.home / 'my scratch'}")
    assert list(shell.home.glob("my scratch/*/session-*/logs/node.log"))
    assert "1 alive" in shell.skate("status")


def test_a_node_may_start_before_its_head(shell, free_port):
    shell.skate("get-auth-token", "--generate")
    early = shell.spawn("start", f"--address=localhost:{free_port}")
    assert "Waiting up to 300 s" in early.stdout.readline()
    until(psutil.Process(early.pid).children)
    shell.start_head(f"--port={free_port}")
    assert early.wait(60) == 0
    assert "2 alive" in shell.skate("status")


def test_a_node_gives_up_on_a_head_that_never_comes(shell, free_port):
    shell.skate("get-auth-token", "--generate")
    output = shell.skate("start", f"--address=127.0.0.1:{free_port}", "--join-timeout=1", code=1)
    assert f"127.0.0.1:{free_port}" in output.partition("Error:")[2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_wait_leaves_nothing(shell, free_port, number):
    shell.skate("get-auth-token", "--generate")
    waiting = shell.spawn("start", f"--address=127.0.0.1:{free_port}")
    until(psutil.Process(waiting.pid).children)
    waiting.send_signal(number)
    assert waiting.wait(20) == 128 + number
    until(lambda: not shell.processes())


def test_a_second_head_on_one_port_is_refused(shell, free_port):
    shell.start_head(f"--port={free_port}")
    assert "already running" in shell.skate("start", *shell.head_flags(f"--port={free_port}"), code=1)


@pytest.mark.parametrize("flag", ["--port", "--dashboard-port"])
def test_a_port_in_use_is_named_and_nothing_stays_up(shell, taken_port, flag):
    assert str(taken_port) in shell.skate("start", *shell.head_flags(f"{flag}={taken_port}", http=True), code=1)
    until(lambda: not shell.processes())


def test_the_head_serves_http_on_one_more_port(shell):
    output = shell.skate("start", *shell.head_flags(http=True))
    url = re.search(r"skate job submit --address=(http://127.0.0.1:\d+)", output)[1]
    assert listening(shell) == sorted([shell.records()["head"].address, url.removeprefix("http://")])
    token = shell.token_file.read_text().strip()
    request = urllib.request.Request(f"{url}/api/jobs/", headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        assert json.load(reply) == []


def test_without_the_extra_the_head_starts_and_says_what_to_install(shell):
    hidden = "import sys; sys.modules.update(starlette=None, uvicorn=None); from skate._cli import main; main()"
    shell.launcher = [sys.executable, "-c", hidden]
    assert "dashboard extra" in shell.skate("start", *shell.head_flags("--include-dashboard", http=True), code=1)
    output = shell.skate("start", *shell.head_flags(http=True))
    assert re.search(r"-m pip install .*starlette.*uvicorn", output)
    assert set(shell.records()) == {"head"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_block_passes_a_signal_on_and_exits_cleanly(shell, number):
    head, _ = shell.blocking(*shell.head_flags(http=True))
    node, _ = shell.blocking("--address=auto")
    for process in (node, head):
        process.send_signal(number)
        assert process.wait(20) == 0
    until(lambda: not shell.processes())


def test_block_fails_when_the_head_dies(shell):
    head, _ = shell.blocking(*shell.head_flags(http=True))
    node, _ = shell.blocking("--address=auto")
    os.kill(shell.records()["head"].pid, signal.SIGKILL)
    assert "killed by SIGKILL" in head.communicate(timeout=30)[0]
    assert head.returncode == 128 + signal.SIGKILL
    assert "head" in node.communicate(timeout=30)[0].partition("node.log.")[2]
    assert node.returncode == 1
    until(lambda: not shell.processes())


def test_killing_a_blocking_command_ends_its_node(shell):
    command, _ = shell.blocking(*shell.head_flags(http=True))
    started = shell.records().values()
    assert len(started) == 2
    command.kill()
    until(lambda: all(is_gone(record.pid) for record in started))
