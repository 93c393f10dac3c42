"""Helpers for tests on real processes. Hundreds of workers import it, so it does without pytest."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import cloudpickle
import psutil

ROOT = Path(__file__).parents[1]


def until(condition, timeout=20):
    """Wait for `condition()` to be true, and return what it gave."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s: {condition}"
        time.sleep(min(0.01 + waited / 50, 0.1))  # asking costs CPU that other tests could use
    return result


@contextlib.contextmanager
def by_value(*modules):
    """Workers cannot import the tests' modules, so what is in these is sent to them."""
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in modules:
        cloudpickle.unregister_pickle_by_value(module)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_script(folder, source, *, env=None, command=(sys.executable,), timeout=100, check=True):
    """Run `source` as a program in `folder`, and return the finished process."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    result = subprocess.run(
        [*command, script], cwd=folder, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def output_of(script, *arguments):
    """What an example or a benchmark prints. `script` is its path in the repository."""
    result = subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
