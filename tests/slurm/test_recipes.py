"""The recipes of docs/clusters.md, as they are printed."""

import configparser
import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from network.machines import Network, obstacle
from support import until

PAGE = (Path(__file__).parents[2] / "docs/clusters.md").read_text(encoding="utf-8")


def block(containing):
    return next(text for text in re.findall(r"(?ms)^```\w+\n(.*?)^```$", PAGE) if containing in text)


PROGRAM = block("Tasks ran on")
UNITS = {
    name: block(f"/{name}").replace("/opt/skate", sys.prefix) for name in ("skate-head.service", "skate-node.service")
}


def test_the_sbatch_script(site):
    output = site.submit(PROGRAM, command=block("#SBATCH")).wait()
    assert "Hosts: 2, CPUs: 8, GPUs: 4.\nTasks ran on n1 n2\n" in output


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
@pytest.mark.parametrize("name", UNITS)
def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path, name):
    (tmp_path / name).write_text(UNITS[name])
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert name not in result.stderr


def test_the_units_commands_make_a_cluster_in_any_order_and_stop_on_sigterm(tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.closing(Network(tmp_path)) as network:
        head, other = network.add("head"), network.add("other")
        for machine in network.machines:  # a unit has hardly any environment
            machine.env = {name: machine.env[name] for name in ("HOME", "TMPDIR", "PATH")}
        other.write(".skate/auth_token", head.skate("get-auth-token", "--generate").split()[-1])

        def start(machine, name):
            unit = configparser.ConfigParser()
            unit.read_string(UNITS[name].replace("10.0.0.5", head.ip))
            command = shlex.split(unit["Service"]["ExecStart"])
            return machine.spawn("sh", "-c", 'echo $$ >pid; exec "$@"', "sh", *command, text=True)

        services = start(other, "skate-node.service"), start(head, "skate-head.service")
        for service in services:
            assert any("Logs are in" in line for line in service.stdout)
        other.write("main.py", PROGRAM)
        assert other.run(sys.executable, "main.py") == "Tasks ran on head other\n"
        head.run("sh", "-c", "kill $(cat pid)")
        assert [service.wait(30) for service in services] == [1, 0]
        until(lambda: not head.pythons() and not other.pythons())


def test_the_command_for_ray(ray_cluster, tmp_path):
    ray_cluster.provide({"num_cpus": 2, "num_gpus": 0})
    (tmp_path / "main.py").write_text(PROGRAM)
    env = {name: value for name, value in os.environ.items() if name not in ("SKATE_ENGINE", "SKATE_ADDRESS")}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
    output = subprocess.check_output(block("SKATE_ENGINE"), shell=True, cwd=tmp_path, env=env, text=True)
    assert f"Tasks ran on {socket.gethostname()}\n" in output
