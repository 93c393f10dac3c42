"""Turns a child of the fork server into a worker, either as it is or by way of a fresh interpreter."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import re
import resource
import socket
import sys
import tempfile
import traceback
from importlib.machinery import PathFinder
from typing import NoReturn

import msgspec

from skate import _processes, _session
from skate._wire.launch import (
    PRELOADABLE,
    STACK_SIGNAL,
    Setup,
    Spawn,
    WorkerDescriptors,
    crash_file,
    package_folder,
    scratch_folder,
)
from skate._worker import output, shared_memory, versions, virtualenvs
from skate._worker.engine import WorkerEngine
from skate._worker.runner import Runner

_Handover = tuple[Setup, WorkerDescriptors, str | None]
_PACKAGES = {name.partition(".")[0] for name in PRELOADABLE} - {"asyncio", "skate"} | {"gymnasium", "starlette"}


def become_worker(spawn: Spawn, descriptors: WorkerDescriptors, server: int, set_on_import: dict[str, str]) -> NoReturn:
    setup = spawn.setup
    os.setpgid(0, 0)
    _processes.die_with(server)
    _processes.adopt_orphans()
    for descriptor, target in ((descriptors.stdout, 1), (descriptors.stderr, 2)):
        os.dup2(descriptor, target)
        os.close(descriptor)
    _set_variables(setup)
    _enter_folder(setup)
    if not (spawn.by_exec or _has_the_wrong_copy(setup)):
        _adjust_preloaded(set_on_import)
        _serve(setup, descriptors, None)
    python, problem = sys.executable, None
    if setup.env.pip:
        try:
            python = virtualenvs.ensure(setup)
        except (virtualenvs.InstallError, OSError) as error:
            problem = str(error)
    with tempfile.TemporaryFile(dir=setup.welcome.session_dir) as handover:
        handover.write(msgspec.msgpack.encode((setup, descriptors, problem)))
        handover.seek(0)
        os.set_inheritable(handover.fileno(), True)
        os.execv(python, _processes.python_command(__name__, handover.fileno(), python=python))


def main() -> NoReturn:
    """Where a fresh interpreter comes in."""
    with open(int(sys.argv.pop()), "rb") as handover:
        setup, descriptors, problem = msgspec.msgpack.decode(handover.read(), type=_Handover)
    _serve(setup, descriptors, problem)


def _set_variables(setup: Setup) -> None:
    environ = os.environ
    environ.setdefault("OMP_NUM_THREADS", str(setup.threads))
    environ["_SKATE_SCRATCH_DIR"] = scratch_folder_of(setup)
    environ.update({name: _expand(text) for name, text in setup.env.env_vars})
    if setup.gpus is None or environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "0") not in ("", "0"):
        return
    if setup.gpus or "CUDA_VISIBLE_DEVICES" not in dict(setup.env.env_vars):
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(setup.gpus)


def scratch_folder_of(setup: Setup) -> str:
    """Where the libraries keep the worker's temporary files. The fork server removes it after the worker."""
    worker = setup.welcome.client
    if chosen := _expand(dict(setup.env.env_vars).get("TMPDIR", "")):
        return os.path.join(setup.cwd, chosen, f"skate-{worker.hex()}")
    return scratch_folder(setup.welcome.session_dir, worker)


def _enter_folder(setup: Setup) -> None:
    welcome, package = setup.welcome, setup.env.working_dir
    with contextlib.suppress(OSError):  # the driver's folder has been removed, or is on another machine
        os.chdir(package_folder(welcome.session_dir, welcome.job, package) if package else setup.cwd)


def _expand(text: str) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda match: os.environ.get(match[1], ""), text)


def _shipped(setup: Setup) -> list[str]:
    """A submitted job's are links, which do not last as long as the folders."""
    folders = (package_folder(setup.welcome.session_dir, setup.welcome.job, name) for name in setup.env.packages())
    return list(map(os.path.realpath, folders))


def _has_the_wrong_copy(setup: Setup) -> bool:
    """Whether the job's path leads to another copy of a package that the server has imported."""
    path = [*_shipped(setup), *setup.sys_path]
    for name in _PACKAGES & sys.modules.keys():
        found = PathFinder.find_spec(name, path)
        if found and found.origin and found.origin != sys.modules[name].__file__:
            return True
    return False


def _adjust_preloaded(set_on_import: dict[str, str]) -> None:
    """Modules that the server imported have its random state and one thread, and lack the variables that they set."""
    for name, text in set_on_import.items():
        os.environ.setdefault(name, text)
    modules = sys.modules
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "torch" in modules:
        modules["torch"].default_generator.seed()
    wanted = os.environ["OMP_NUM_THREADS"].partition(",")[0]
    if wanted.isdigit() and (threads := int(wanted)) > 1 and "numpy" in modules:
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)
        if "torch" in modules:
            modules["torch"].set_num_threads(threads)
        if "pyarrow" in modules:
            modules["pyarrow"].set_cpu_count(threads)


def _serve(setup: Setup, descriptors: WorkerDescriptors, problem: str | None) -> NoReturn:
    try:
        _settle_in(setup, descriptors)
        engine = WorkerEngine(socket.socket(fileno=descriptors.link), setup, (descriptors.arena, descriptors.spill))
        _session.install_worker_engine(engine)
        versions.install(engine, _shipped(setup))
        shared_memory.install()
        Runner(engine, descriptors, problem).run()
    except BaseException:
        traceback.print_exc()
        output.flush()
        os._exit(1)
    os._exit(0)


def _settle_in(setup: Setup, descriptors: WorkerDescriptors) -> None:
    for descriptor in (
        descriptors.link,
        descriptors.channel,
        descriptors.tickets,
        descriptors.arena,
        descriptors.spill,
    ):
        os.set_inheritable(descriptor, False)
    output.install()
    with contextlib.suppress(OSError):  # a full disk only costs the stack of a crash
        path = crash_file(setup.welcome.session_dir, setup.welcome.client)
        faulthandler.enable(stacks := os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), all_threads=False)
        faulthandler.register(STACK_SIGNAL, stacks)
    os.umask(setup.umask)
    resource.setrlimit(resource.RLIMIT_NOFILE, (setup.descriptor_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    env = setup.env
    shipped = _shipped(setup)
    # Packages that were installed for this worker come before the driver's.
    installed = (
        [path for path in sys.path if path.startswith(sys.prefix) and path not in setup.sys_path] if env.pip else []
    )
    sys.path[:] = dict.fromkeys([*shipped, *installed, *setup.sys_path, *sys.path])
    if shipped:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*shipped, os.environ.get("PYTHONPATH")]))
    if setup.aliases_ray:
        importlib.import_module("skate._compat").alias_ray()
