"""Brings the driver's copy of Skate to Ray's workers, which need not have it installed.

It travels through the cluster's key-value store. A `runtime_env` would do too, but Ray cannot add to that of a
program that is connected already, and it starts new workers for each one.
"""

from __future__ import annotations

import functools
import hashlib
import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import cloudpickle

import skate
from skate._ray.tables import Table

_ARCHIVES = Table("skate-code")


def upload() -> str:
    """Return the archive's name. The cluster keeps one for each content, so that a detached actor can restart."""
    archive = _archive()
    name = hashlib.sha256(archive).hexdigest()[:32]
    if not _ARCHIVES.keys(name):
        _ARCHIVES.put(name, archive)
    return name


@functools.cache
def _archive() -> bytes:
    files = {
        f"{package.__name__}/{path.relative_to(folder)}": path
        for package in (skate, cloudpickle)
        for folder in reversed(package.__path__)
        for path in Path(folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name].read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()


def loader(name: str) -> Callable[[], ModuleType]:
    """A function that returns `skate._ray.worker` in any of Ray's workers. It pickles without a mention of Skate."""
    key, namespace, version = _ARCHIVES.locate(name), _ARCHIVES.namespace, skate.__version__

    def load() -> ModuleType:
        import importlib
        import os
        import sys
        import tempfile

        import ray
        from ray.experimental.internal_kv import _internal_kv_get

        if "skate" not in sys.modules:
            session = ray._private.worker.global_worker.node.get_session_dir_path()
            if not os.path.isdir(folder := os.path.join(session, f"skate-{name}")):
                with tempfile.TemporaryDirectory(dir=session) as scratch:
                    with zipfile.ZipFile(io.BytesIO(_internal_kv_get(key, namespace=namespace))) as archive:
                        archive.extractall(unpacked := os.path.join(scratch, "content"))
                    try:
                        os.rename(unpacked, folder)
                    except OSError:
                        if not os.path.isdir(folder):  # otherwise another worker was faster
                            raise
            sys.path.insert(0, folder)
        if (found := importlib.import_module("skate").__version__) != version:
            raise ImportError(f"The driver has Skate {version}, but this worker has already imported Skate {found}.")
        worker = importlib.import_module("skate._ray.worker")
        worker.start(name)
        return worker

    return load
