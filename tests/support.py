"""Helpers for tests on real processes."""

import os
import subprocess
import sys
import textwrap
import time

import psutil


def until(condition, timeout=20):
    """Wait for `condition()` to be true, and return what it gave."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return result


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
