"""Deploys applications by import path. Each is imported by a new process, in its own runtime environment."""

from __future__ import annotations

import hashlib
import importlib
import inspect
import os
import sys
import sysconfig
import traceback
import typing
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

import skate
from skate._common.text import suggest
from skate.exceptions import RayError
from skate.serve import _api
from skate.serve._deployment import Application, Deployment, parse_logging
from skate.serve._files import Configuration, Entry
from skate.serve._release import Draft
from skate.serve.exceptions import RayServeException


def apply(configuration: Configuration, *, prune: bool, restart: bool = False) -> None:
    """Deploy its applications together, and with `prune` remove those of earlier files that it leaves out.

    Unless `restart`, replicas whose code and resources are unchanged keep running.
    """
    entries: list[Entry] = configuration.applications
    _api.start(configuration.proxy_location, configuration.http_options, None, configuration.logging_config)
    named = {entry.name for entry in entries}
    dropped = [release for release in _api.releases().values() if prune and release.source and release.app not in named]
    prefixes = {"/" if entry.route_prefix is msgspec.UNSET else entry.route_prefix for entry in entries} - {None}
    for release in dropped:
        if release.route_prefix in prefixes:
            _api.delete(release.app)
    deploying = [_submit(entry, restart) for entry in entries]
    if failures := list(filter(None, map(_outcome, deploying))):
        raise _api.DeployError("\n\n".join(failures))
    for release in dropped:
        _api.delete(release.app)


def describe(entry: Entry) -> list[dict[str, Any]]:
    """The options that the application's code gives to each of its deployments."""
    deployments = _draft(entry, _load(entry), None).deployments
    return [{**deployment._given, "name": name} for name, deployment in deployments.items()]


def _submit(entry: Entry, restart: bool) -> skate.ObjectRef[str]:
    environment = dict(entry.runtime_env)
    if "working_dir" in environment or "py_modules" in environment:
        # The core copies a folder once for each list of patterns. This one is a comment, so that it looks again.
        environment["excludes"] = [*environment.get("excludes", ()), f"# {uuid.uuid4().hex}"]
    options: dict[str, Any] = {"num_cpus": 0, "max_calls": 1, "max_retries": 0, "name": entry.name}
    return skate.remote(_deploy, runtime_env=environment, **options).remote(entry, restart)


def _outcome(ref: skate.ObjectRef[str]) -> str:
    try:
        return skate.get(ref)
    except RayError as error:
        return str(error)


def _deploy(entry: Entry, restart: bool) -> str:
    """Return why it failed, if it did."""
    try:
        loaded = set(sys.modules)
        application = _load(entry)
        draft = _draft(entry, application, None if restart else _fingerprint(entry, sys.modules.keys() - loaded))
        prefix = _api.prefix_for(application) if entry.route_prefix is msgspec.UNSET else entry.route_prefix
        _api.deploy(draft.publish(prefix, {"name": entry.name} | msgspec.to_builtins(entry)))
    except (RayServeException, TypeError, ValueError) as error:
        return str(error)
    return ""


def _draft(entry: Entry, application: Application, origin: str | None) -> Draft:
    overrides = {options["name"]: options for options in entry.deployments}
    logging_config = parse_logging(entry.logging_config, _api.default_logging())
    return Draft(entry.name, application, logging_config, overrides, origin)


def _load(entry: Entry) -> Application:
    module_name, name = entry.place
    try:
        module = importlib.import_module(module_name)
        found = getattr(module, name, None)
        if callable(found) and not isinstance(found, Deployment):
            found = _build(found, entry.args)
        elif entry.args:
            raise RayServeException(f"{entry.import_path} takes no arguments. Name a function that builds it.")
    except RayServeException:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise RayServeException(f"There is no module {module_name!r}. Name its folder with --app-dir.") from None
        frames = traceback.format_exception(error)
        shown = "".join(frame for frame in frames if not any(own in frame for own in (__file__, "importlib")))
        raise RayServeException(f"Importing {entry.import_path} failed:\n{shown.rstrip()}") from None
    if isinstance(found, Application):
        return found
    if not hasattr(module, name):
        names = [name for name, value in vars(module).items() if isinstance(value, Application)]
        raise RayServeException(f"The module {module_name} has no {name!r}. {suggest(name, names)}")
    raise RayServeException(
        f"{entry.import_path} gives {found!r}. It must be a deployment's .bind(...), or return one."
    )


def _build(builder: Callable[..., Any], args: dict[str, Any]) -> Any:
    """It takes the arguments as a dict, or as the Pydantic model that it is annotated with."""
    if not (parameters := list(inspect.signature(builder).parameters)) and not args:
        return builder()
    model = typing.get_type_hints(builder).get(parameters[0]) if parameters else None
    return builder(model.model_validate(args) if model and hasattr(model, "model_validate") else args)


def _fingerprint(entry: Entry, imported: set[str]) -> str:
    """Of the entry's code: its arguments and environment, the user's modules, and what is shipped with them."""
    digest = hashlib.sha256(repr((entry.import_path, entry.args, entry.runtime_env)).encode())
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    files = [(name, getattr(sys.modules[name], "__dict__", {}).get("__file__")) for name in sorted(imported)]
    own = entry.place[0].partition(".")[0]
    paths = [
        Path(file)
        for name, file in files
        if isinstance(file, str) and os.path.isfile(file) and (not file.startswith(installed) or name.startswith(own))
    ]
    if "working_dir" in entry.runtime_env:  # without the configuration, whose changes need not restart anything
        shipped = (path for path in sorted(Path().rglob("*")) if path.suffix not in (".pyc", ".yaml", ".yml"))
        paths += filter(Path.is_file, shipped)
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
