"""Turns a graph of bound deployments into a release, and starts the launchers that hold its code."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

import skate
from skate._common.text import suggest
from skate.serve._control import directory
from skate.serve._control.launcher import Launcher
from skate.serve._deployment import Application, Deployment
from skate.serve._pickling import pickle_definition
from skate.serve._records import Plan, Release
from skate.serve.handle import DeploymentHandle
from skate.serve.schema import LoggingConfig


class Draft:
    """`overrides` are options by deployment. `origin` is the import path with its arguments and environment."""

    def __init__(
        self,
        name: str,
        ingress: Application,
        logging_config: LoggingConfig,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        origin: object = None,
    ) -> None:
        self._name, self._logging_config, self._overrides, self._origin = name, logging_config, overrides or {}, origin
        self._names: dict[Application, str] = {}
        self._plans: dict[str, Plan] = {}
        self._definitions: dict[str, bytes] = {}
        self._environments: dict[str, Any] = {}
        self.deployments: dict[str, Deployment] = {}
        self._ingress = self._add(ingress)
        for unknown in self._overrides.keys() - self._plans.keys():
            raise ValueError(f"The application {name!r} has no deployment {unknown!r}. {suggest(unknown, self._plans)}")

    def publish(
        self, route_prefix: str | None, source: dict[str, Any] | None, displaces: Sequence[str] = ()
    ) -> Release:
        id, plans = uuid.uuid4().hex, dict(self._plans)
        groups: dict[str, list[str]] = {}
        for name, environment in self._environments.items():
            groups.setdefault(_text(environment), []).append(name)
        launchers = []
        try:
            for number, names in enumerate(groups.values()):
                launcher, environment = f"launcher/{id}/{number}", shipped_afresh(self._environments[names[0]])
                definitions = {name: self._definitions[name] for name in names}
                options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1, "runtime_env": environment}
                launchers.append(directory.start_actor(Launcher, launcher, definitions, **options))
                plans |= {name: msgspec.structs.replace(plans[name], launcher=launcher) for name in names}
        except BaseException:
            for actor in launchers:
                skate.kill(actor)
            raise
        return Release(
            id=id,
            app=self._name,
            ingress=self._ingress,
            plans=plans,
            route_prefix=route_prefix,
            created_at=time.time(),
            source=source,
            displaces=list(displaces),
        )

    def _add(self, application: Application) -> str:
        """Those that it is bound to get their names first, as in Ray."""
        if application in self._names:
            return self._names[application]
        dependencies: dict[str, str] = {}

        def to_handle(other: Application) -> DeploymentHandle[Any]:
            name = self._add(other)
            dependencies[name] = self._plans[name].version
            return DeploymentHandle(name, self._name)

        deployment = application._deployment
        definition = pickle_definition(deployment.func_or_class, application._args, application._kwargs, to_handle)
        candidates = itertools.chain([deployment.name], (f"{deployment.name}_{n}" for n in itertools.count(1)))
        name = self._names[application] = next(name for name in candidates if name not in self._plans)
        self.deployments[name] = deployment = deployment.options(**self._overrides.get(name, {}))
        options, target = deployment._options, deployment.func_or_class
        if options.user_config is not None and not (inspect.isclass(target) and hasattr(target, "reconfigure")):
            raise ValueError(f"{name} has a user_config, so it must be a class with a method reconfigure(config).")
        actor_options = options.actor_options
        self._definitions[name], self._environments[name] = definition, actor_options.pop("runtime_env", None)
        # Nothing shows whether the files that a constructor reads have changed, so only the user can vouch for that.
        identity = [options.version or uuid.uuid4().hex, self._origin, options.actor_options, sorted(dependencies)]
        self._plans[name] = Plan(
            name=name,
            version=uuid.uuid4().hex,
            digest=hashlib.sha256(_text(identity).encode()).hexdigest(),
            actor_options=actor_options,
            dependencies=dependencies,
            settings=options.settings(self._logging_config),
        )
        return name


def shipped_afresh(environment: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The core copies a folder once for each list of patterns. The one added is a comment, so that it looks again."""
    if environment and (environment.get("working_dir") or environment.get("py_modules")):
        if (excludes := environment.get("excludes")) is None:
            excludes = skate.get_runtime_context().runtime_env.get("excludes", ())
        return {**environment, "excludes": [*excludes, f"# {uuid.uuid4().hex}"]}
    return environment


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
