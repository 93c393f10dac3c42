"""A real head with its HTTP server, in folders of its own."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import zipfile

import httpx
import pytest

from skate._cluster.addresses import parse_address
from skate._cluster.launch import start_node
from skate._http.launch import start_http
from skate._wire.launch import Membership
from skate.job_submission import JobSubmissionClient
from support import is_gone, until

TOKEN = "the-token-of-these-tests"
ASLEEP = "echo asleep; sleep 600"


@contextlib.contextmanager
def own_machine(folder):
    """No other cluster, token or address can be seen from in here."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SKATE_", "RAY_"))]:
            patch.delenv(name)
        for name, value in {"HOME": folder, "TMPDIR": folder, "SKATE_AUTH_TOKEN": TOKEN}.items():
            patch.setenv(name, str(value))
        patch.setattr(tempfile, "tempdir", str(folder))
        yield


class Head:
    def __init__(self, port=0, max_jobs=None, host="127.0.0.1", **options):
        membership = Membership(TOKEN, None, ("127.0.0.1", port), 30, os.getpid())
        self.process, self.node = start_node({"num_cpus": 2, "num_gpus": 0} | options, membership)
        self._processes = [self.process]
        try:
            self.server = start_http(self.node, TOKEN, host, 0, None, os.getpid(), max_jobs)
        except BaseException:
            self.process.terminate()
            self.process.wait()
            raise
        self.url = self.server.address
        self.client = JobSubmissionClient(self.url)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False)

    def add_node(self, **options):
        membership = Membership(TOKEN, parse_address(self.node.address), ("127.0.0.1", 0), 30, os.getpid())
        process, node = start_node({"num_cpus": 1, "num_gpus": 0} | options, membership)
        self._processes.append(process)
        return node

    def submit(self, entrypoint, **options):
        return self.client.submit_job(entrypoint=entrypoint, **options)

    def finish(self, id):
        """Wait for the job to end, and return its record and its log."""
        until(lambda: self.client.get_job_status(id).is_terminal(), 90)
        return self.client.get_job_info(id), self.client.get_job_logs(id)

    def output(self, entrypoint, **options):
        details, log = self.finish(self.submit(entrypoint, **options))
        assert details.status == "SUCCEEDED", details.message + log
        return log

    def wait_for(self, id, text):
        """Return the log once it has `text`."""
        return until(lambda: text in (log := self.client.get_job_logs(id)) and log)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        for process in reversed(self._processes):
            process.send_signal(signal.SIGTERM)
            process.wait()
        until(lambda: is_gone(self.server.pid))


def project(folder, **sources):
    """Write a module for each keyword, and return the `runtime_env` that ships them."""
    folder.mkdir(exist_ok=True)
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    return {"working_dir": str(folder)}


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def skate_job(*arguments, **settings):
    command = [sys.executable, "-m", "skate", "job", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **settings)
