"""Builds the virtual environment for a `pip` list, once. It sees the driver's packages behind its own."""

from __future__ import annotations

import fcntl
import os
import site
import subprocess
import sys
from pathlib import Path

from skate._wire.launch import Setup

_OUTPUT_CHARS = 4000


class InstallError(Exception):
    pass


def ensure(setup: Setup) -> str:
    """Return the environment's interpreter, and put its programs on the path."""
    import hashlib

    requirements = "\n".join(setup.env.pip)
    # A requirement may be a path, which means one thing from here and another from there.
    base = os.getcwd()
    has_paths = any(part.startswith(".") or os.path.exists(f"{base}/{part}") for part in requirements.split())
    key = "\0".join([sys.prefix, sys.version, requirements, (setup.env.working_dir or base) if has_paths else ""])
    cache = Path(setup.welcome.session_dir).parent / "pip"
    cache.mkdir(exist_ok=True)
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:32]
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _build(folder, requirements, base)
    os.environ["PATH"] = os.pathsep.join([str(folder / "bin"), os.environ.get("PATH", os.defpath)])
    return str(folder / "bin" / "python")


def _build(folder: Path, requirements: str, base: str) -> None:
    import importlib.util
    import venv

    venv.create(folder, clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    (packages,) = folder.glob("lib/python*/site-packages")
    outer = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (packages / "outer.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in outer))
    (folder / "requirements.txt").write_text(requirements, "utf-8")
    command = [f"{folder}/bin/python", "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
    result = subprocess.run(
        [*command, "-r", f"{folder}/requirements.txt"],
        cwd=base,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        listed = requirements.splitlines()
        raise InstallError(f"pip could not install the runtime_env's {listed}:\n{result.stdout[-_OUTPUT_CHARS:]}")
    (folder / "complete").touch()
