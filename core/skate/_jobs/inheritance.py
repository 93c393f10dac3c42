"""What `init` does differently inside a submitted job."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

from skate._cluster.folders import OUTPUTS_VARIABLE
from skate._engine import Context

CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""JSON with the job's `runtime_env` and `metadata`. Programs read it under this name."""
REPORT_KEY = "skate_report_to"

_OVERRIDE_VARIABLE = "RAY_OVERRIDE_JOB_RUNTIME_ENV"


def inherit(own: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the `runtime_env` that `init` was given into the job's."""
    jobs: dict[str, Any] = _config().get("runtime_env") or {}
    own = {key: value for key, value in own.items() if value is not None}
    their_variables, own_variables = jobs.get("env_vars", {}), own.get("env_vars", {})
    clashes = sorted(jobs.keys() & own.keys() - {"env_vars"})
    clashes += [f"env_vars[{name!r}]" for name in own_variables if name in their_variables]
    if clashes and os.environ.get(_OVERRIDE_VARIABLE) != "1":
        raise ValueError(
            f"Both the job's runtime_env and the one given to init() set {', '.join(clashes)}. Set each in one place, "
            f"or put {_OVERRIDE_VARIABLE}=1 in the job's env_vars to let init() win."
        )
    variables = {**their_variables, **own_variables}
    merged = {**jobs, **own}
    if (outputs := os.environ.get(OUTPUTS_VARIABLE)) and merged.keys() & {"working_dir", "py_modules"}:
        variables[OUTPUTS_VARIABLE] = outputs  # for the nodes, which put the workers' copies there
    return merged | ({"env_vars": variables} if variables else {})


def report(driver: Context) -> None:
    """Tell the job's supervisor who has connected, for the job's record."""
    if path := _config().get(REPORT_KEY):
        with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
            print(driver.job_id, driver.node_address, os.getpid(), file=pipe)


def _config() -> dict[str, Any]:
    config: dict[str, Any] = json.loads(os.environ.get(CONFIG_VARIABLE) or "{}")
    return config
