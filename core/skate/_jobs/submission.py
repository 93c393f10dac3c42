"""A request to run a job, and its checks."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from skate._checks import check_keywords, is_amount, is_text
from skate._options import check_gpus, check_resources, check_runtime_env

UPLOADED = "gcs://"
"""In a `runtime_env`, this and an upload's name stand in place of a path."""

_ID_CHARS = 200


class Submission(msgspec.Struct):
    entrypoint: str
    submission_id: str | None = None
    runtime_env: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_memory: float | None = None
    entrypoint_resources: dict[str, float] = {}

    @classmethod
    def of(cls, **fields: Any) -> Submission:
        """Raise `TypeError` or `ValueError` for a field that is wrong. None means the default."""
        check_keywords("job option", fields, _CHECKS, ["entrypoint_label_selector"])
        given = {name: value for name, value in fields.items() if value is not None and name in _CHECKS}
        if "entrypoint" not in given:
            raise ValueError('A job needs an entrypoint: the shell command to run, such as "python train.py".')
        if "job_id" in given:  # Ray's older name for it
            given.setdefault("submission_id", given.pop("job_id"))
        given["runtime_env"] = {key: value for key, value in given.get("runtime_env", {}).items() if value is not None}
        return cls(**given)

    @classmethod
    def loads(cls, body: bytes) -> Submission:
        """Read one that a client has sent. Every fault is a `ValueError`."""
        try:
            fields = msgspec.json.decode(body, type=dict[str, Any])
            _drop_rays_defaults(fields.get("runtime_env"))
            submission = cls.of(**fields)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise ValueError(f"The body must be a JSON object that describes a job: {error}.") from None
        except (TypeError, OverflowError) as error:
            raise ValueError(str(error)) from None
        for key in ("pip", "uv"):
            if isinstance(submission.runtime_env.get(key), str):
                raise ValueError(f"{key} names a file, which the head cannot read. Send the list of its packages.")
        return submission

    def needs(self) -> dict[str, Any]:
        """The options of an actor that holds what the entrypoint asks for. Empty if it asks for nothing."""
        needs = {
            "num_cpus": self.entrypoint_num_cpus,
            "num_gpus": self.entrypoint_num_gpus,
            "memory": self.entrypoint_memory,
            "resources": dict(self.entrypoint_resources),
        }
        return {name: amount for name, amount in needs.items() if amount}


def map_packages(runtime_env: dict[str, Any], change: Callable[[str, Any], str]) -> dict[str, Any]:
    """A copy, with `change(key, value)` in place of `working_dir` and of each of `py_modules`."""
    changed = dict(runtime_env)
    if changed.get("working_dir") is not None:
        changed["working_dir"] = change("working_dir", changed["working_dir"])
    if isinstance(changed.get("py_modules"), list | tuple):
        changed["py_modules"] = [change("py_modules", module) for module in changed["py_modules"]]
    return changed


def new_id() -> str:
    return f"raysubmit_{secrets.token_hex(8)}"


def is_upload(source: object) -> bool:
    return isinstance(source, str) and source.startswith(UPLOADED)


def _drop_rays_defaults(runtime_env: object) -> None:
    """Ray's client adds these by itself, and none changes what is installed."""
    if isinstance(runtime_env, dict):
        runtime_env.pop("_ray_commit", None)
        if isinstance(uv := runtime_env.get("uv"), dict):
            for key, default in (("uv_check", False), ("uv_pip_install_options", ["--no-cache"])):
                if uv.get(key) == default:
                    del uv[key]


def _check_entrypoint(name: str, value: Any) -> None:
    is_text(name, value)
    if not value.strip() or "\0" in value:
        raise ValueError(f"{name} must be a shell command, not {value!r}.")


def check_id(name: str, value: Any) -> None:
    is_text(name, value)
    if len(value) > _ID_CHARS or not value.isprintable() or "/" in value or not value.strip("."):
        raise ValueError(
            f"{name} must be up to {_ID_CHARS} printable characters, with no slash and not only dots, not {value!r}."
        )


def _check_metadata(name: str, value: Any) -> None:
    if not isinstance(value, dict) or not all(isinstance(text, str) for pair in value.items() for text in pair):
        raise TypeError(f"{name} must be a dict from strings to strings, not {value!r}.")


def _check_environment(name: str, value: Any) -> None:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise TypeError(f'{name} must be a dict with keys such as "working_dir" and "env_vars", not {value!r}.')
    check_runtime_env(name, map_packages(value, lambda key, source: "" if is_upload(source) else source))
    if callable(value.get("worker_process_setup_hook")):
        raise TypeError('A job\'s worker_process_setup_hook must be a name, as "module.function".')


_CHECKS = {
    "entrypoint": _check_entrypoint,
    "submission_id": check_id,
    "job_id": check_id,
    "runtime_env": _check_environment,
    "metadata": _check_metadata,
    "entrypoint_num_cpus": is_amount,
    "entrypoint_num_gpus": check_gpus,
    "entrypoint_memory": is_amount,
    "entrypoint_resources": check_resources,
}
