"""Uploads the folders that a job's `runtime_env` names, and reads its requirements file."""

from __future__ import annotations

import hashlib
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skate._client import packages
from skate._client.environments import _requirements
from skate._cluster.folders import user_root
from skate._jobs import archives
from skate._jobs.connection import Connection
from skate._jobs.submission import UPLOADED, is_upload, map_packages


def ship(runtime_env: dict[str, Any], connection: Connection) -> dict[str, Any]:
    """Return the `runtime_env` as the head takes it, with nothing in it that only this machine could read."""
    excludes = runtime_env.get("excludes", ())
    return map_packages(list_requirements(runtime_env), lambda key, source: _upload(key, source, excludes, connection))


def list_requirements(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """A job runs in another folder, where the name of a requirements file would mean something else."""
    return runtime_env | {key: list(_requirements(runtime_env[key])) for key in ("pip", "uv") if key in runtime_env}


def _upload(key: str, source: Any, excludes: Sequence[str], connection: Connection) -> str:
    if is_upload(source):
        return str(source)
    with tempfile.TemporaryDirectory(prefix="upload-", dir=(root := user_root(None))) as scratch:
        (empty := Path(scratch, "content")).mkdir()
        archive = Path(scratch, "archive.zip")
        archives.pack(
            packages.copy(key, packages.locate(source), excludes, empty, Path(root)), archive, zipfile.ZIP_DEFLATED
        )
        with archive.open("rb") as file:
            digest = hashlib.sha256()
            while chunk := file.read(2**20):
                digest.update(chunk)
            name = f"_ray_pkg_{digest.hexdigest()}.zip"
            if not connection.has(f"/api/packages/gcs/{name}"):
                file.seek(0)
                connection.send("PUT", f"/api/packages/gcs/{name}", file)
    return UPLOADED + name
