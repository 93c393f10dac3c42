"""Deploys applications by import path. Each is imported by a new process, in its own runtime environment."""

from __future__ import annotations

import importlib
import inspect
import traceback
import typing
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

import skate
from skate._common.text import suggest
from skate.exceptions import RayError
from skate.serve import _api
from skate.serve._deployment import Application, Deployment, parse_logging
from skate.serve._files import Configuration, Entry
from skate.serve._release import Draft, shipped_afresh
from skate.serve.exceptions import RayServeException


def apply(configuration: Configuration, report: Callable[[str], object], *, prune: bool) -> None:
    """Deploy its applications together, and with `prune` remove those deployed by import path that it leaves out.

    `report` gets a sentence for each application that has changed, even if others then fail.
    """
    entries: list[Entry] = configuration.applications
    _api.start(configuration.proxy_location, configuration.http_options, None, configuration.logging_config)
    named = {entry.name for entry in entries}
    dropped = [name for name, release in _api.releases().items() if prune and release.source and name not in named]
    failures = []
    for entry, deploying in [(entry, _submit(entry, dropped)) for entry in entries]:
        try:
            succeeded, text = skate.get(deploying)
        except RayError as error:
            succeeded, text = False, f"Deploying the application {entry.name!r} failed. {error}"
        if succeeded:
            report(text)
        else:
            failures.append(text)
    for name in dropped:
        if not failures or name not in _api.releases():  # it may have given way to another already
            _api.delete(name)
            report(f"Removed the application {name!r}, which the configuration leaves out.")
    if failures:
        raise _api.DeployError("\n\n".join(failures))


def describe(entry: Entry) -> list[dict[str, Any]]:
    """The options that the application's code gives to each of its deployments."""
    deployments = _draft(entry, _load(entry)).deployments
    return [{**deployment._given, "name": name} for name, deployment in deployments.items()]


def _submit(entry: Entry, dropped: list[str]) -> skate.ObjectRef[tuple[bool, str]]:
    # The modules as they are on disk, although this program may have deployed them before. The replicas keep those.
    variables = {**(entry.runtime_env.get("env_vars") or {}), "SKATE_CODE_VERSION": uuid.uuid4().hex}
    environment = shipped_afresh(entry.runtime_env | {"env_vars": variables})
    options: dict[str, Any] = {"num_cpus": 0, "max_calls": 1, "max_retries": 0, "name": entry.name}
    return skate.remote(_deploy, runtime_env=environment, **options).remote(entry, dropped)


def _deploy(entry: Entry, dropped: list[str]) -> tuple[bool, str]:
    """Return whether it succeeded, and what it changed or why it failed."""
    try:
        application = _load(entry)
        prefix = _api.prefix_for(application) if entry.route_prefix is msgspec.UNSET else entry.route_prefix
        source = {"name": entry.name} | msgspec.to_builtins(entry)
        return True, _api.deploy(_draft(entry, application).publish(prefix, source, dropped)).summary
    except (RayServeException, TypeError, ValueError) as error:
        return False, str(error)


def _draft(entry: Entry, application: Application) -> Draft:
    origin = repr((entry.place, entry.args, entry.runtime_env))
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
