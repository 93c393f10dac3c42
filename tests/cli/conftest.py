import contextlib
import os
import re
import socket
import subprocess
import sys

import psutil
import pytest

from skate._cluster.records import Record
from support import is_gone, run_script, until

QUIET_HEAD = ("--head", "--node-ip-address=127.0.0.1", "--port=0", "--num-cpus=1", "--num-gpus=0")


class Shell:
    """A user with a home and a temp folder of their own, and so with their own token and records."""

    def __init__(self, folder):
        self.home, self.temp = folder / "home", folder / "tmp"
        self.home.mkdir(parents=True)
        self.temp.mkdir()
        self.token_file = self.home / ".skate/auth_token"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SKATE_", "RAY_"))}
        self.env = inherited | {"HOME": str(self.home), "TMPDIR": str(self.temp)}
        self.launcher = [sys.executable, "-m", "skate"]
        self._spawned = contextlib.ExitStack()

    def spawn(self, *arguments):
        """Start `skate`, with both of its streams in one pipe."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen([*self.launcher, *arguments], env=self.env, cwd=self.home, text=True, **streams)
        self._spawned.enter_context(process)
        self._spawned.callback(process.kill)
        return process

    def skate(self, *arguments, code=0):
        process = self.spawn(*arguments)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == code, output
        assert "Traceback" not in output
        return output

    def blocking(self, *arguments):
        """Return the process of `skate start --block`, and its output until it is ready."""
        process, output = self.spawn("start", "--block", *arguments), ""
        while "Logs are in" not in output:
            line = process.stdout.readline()
            assert line, output
            output += line
        return process, output

    def head_flags(self, *flags, http=False):
        return [*QUIET_HEAD, "--dashboard-port=0" if http else "--include-dashboard=false", *flags]

    def start_head(self, *flags, http=False):
        """Return its address."""
        return re.search(r"skate start --address=(\S+)", self.skate("start", *self.head_flags(*flags, http=http)))[1]

    def python(self, source):
        return run_script(self.home, source, command=("env", "-i", *map("=".join, self.env.items()), sys.executable))

    def records(self):
        found = [Record.loads(path.read_bytes()) for path in self.temp.glob("skate-*/running/*.json")]
        return {record.role: record for record in found if not is_gone(record.pid)}

    def processes(self):
        """All that are running with this user's home."""
        everyone = psutil.process_iter(["environ"], ad_value={})
        return [process for process in everyone if (process.info["environ"] or {}).get("HOME") == str(self.home)]

    def close(self):
        self._spawned.close()
        if self.processes():
            self.launcher = [sys.executable, "-m", "skate"]
            self.skate("stop")
            self._spawned.close()
        until(lambda: not self.processes())


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path / "first")) as shell:
        yield shell


@pytest.fixture
def other(tmp_path):
    """A second user, who stands for another machine."""
    with contextlib.closing(Shell(tmp_path / "second")) as shell:
        yield shell


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
