"""Runs a command with a loopback-only network and a process table of its own.

Ray is only ever started in here. Outside, it would report usage, probe for a cloud's metadata service and listen on
every interface. Skate runs in here too, so that both are measured alike.

Usage: python sandbox.py COMMAND [ARGUMENT...]
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

# The shell stays as process 1, to reap orphans. Ray keeps its objects in /dev/shm, which a container makes tiny.
_PREPARE_AND_RUN = 'ip link set lo up && mount -t tmpfs -o size=90% shm /dev/shm && "$@"; exit $?'


def obstacle() -> str | None:
    """Why no sandbox can be made on this machine, if none can."""
    if missing := [program for program in ("unshare", "ip", "mount") if not shutil.which(program)]:
        return f"{missing[0]} is not installed (the packages are util-linux, iproute2 and mount)"
    trial = subprocess.run(_wrap(["true"]), capture_output=True, text=True)
    return f"namespaces need root on this machine ({trial.stderr.strip()})" if trial.returncode else None


@contextlib.contextmanager
def started(command: Sequence[str], pipe: int | None = subprocess.PIPE) -> Iterator[subprocess.Popen[str]]:
    """Start `command`, by default with pipes for its input and output. All that it started ends with the block."""
    with tempfile.TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Ray then does not look for a cloud
        environment = os.environ | {
            "HOME": home,
            "TMPDIR": home,
            "SKATE_ADDRESS": "local",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_ADDRESS": "local",
            "RAY_AUTH_MODE": "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        }
        with subprocess.Popen(_wrap(command), env=environment, stdin=pipe, stdout=pipe, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def _wrap(command: Sequence[str]) -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["--net", "--pid", "--mount-proc", "--kill-child"]
    return ["unshare", *as_root, *namespaces, "sh", "-c", _PREPARE_AND_RUN, "sandbox", *command]


if __name__ == "__main__":
    if reason := obstacle():
        print(f"Skipped, because no sandbox can be made: {reason}.")
    else:
        with started(sys.argv[1:], pipe=None) as process:
            sys.exit(process.wait())
