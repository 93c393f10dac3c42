"""Configuration files: which applications to run, named by where they can be imported from."""

from __future__ import annotations

from collections import Counter
from typing import Any

import msgspec

from skate.serve._deployment import parse_logging
from skate.serve._parsing import check_name, check_route_prefix, parse
from skate.serve.schema import LoggingConfig


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str = "default"
    route_prefix: str | msgspec.UnsetType | None = msgspec.UNSET
    import_path: str
    args: dict[str, Any] = {}
    runtime_env: dict[str, Any] = {}
    logging_config: dict[str, Any] | None = None
    deployments: list[dict[str, Any]] = []

    def __post_init__(self) -> None:
        check_name("an application", self.name)
        check_route_prefix(self.route_prefix or None)
        parse_logging(self.logging_config, LoggingConfig())
        if not all(self.place):
            raise ValueError(f"An import path has the form MODULE:NAME, as in app:model, not {self.import_path!r}.")
        if not all(isinstance(options.get("name"), str) for options in self.deployments):
            raise ValueError(f"Each of the deployments of {self.name!r} needs a name.")
        _refuse_repeats("deployment", [options["name"] for options in self.deployments])

    @property
    def place(self) -> tuple[str, str]:
        """The module, and the name in it."""
        module, _, name = self.import_path.rpartition(":" if ":" in self.import_path else ".")
        return module, name


class Configuration(msgspec.Struct, kw_only=True, omit_defaults=True):
    proxy_location: str | None = None
    http_options: dict[str, Any] = {}
    grpc_options: dict[str, Any] = {}
    logging_config: dict[str, Any] | None = None
    applications: list[Any]


def parse_configuration(given: object) -> Configuration:
    """Its applications are then `Entry` objects."""
    configuration = parse(Configuration, given, "configuration", ("target_capacity",))
    if configuration.grpc_options.get("grpc_servicer_functions"):
        raise ValueError("Skate does not support Serve's gRPC ingress. Remove grpc_options.")
    entries = []
    for number, fields in enumerate(configuration.applications, 1):
        entries.append(entry := parse(Entry, fields, f"configuration of application {number}"))
        entry.route_prefix = fields.get("route_prefix", msgspec.UNSET)  # here null is not the default, but no route
    _refuse_repeats("application", [entry.name for entry in entries])
    prefixes = ["/" if entry.route_prefix is msgspec.UNSET else entry.route_prefix for entry in entries]
    _refuse_repeats("route_prefix", [prefix for prefix in prefixes if prefix])
    configuration.applications = entries
    return configuration


def read_configuration(path: str) -> Configuration:
    import yaml

    try:
        with open(path, "rb") as file:
            return parse_configuration(yaml.safe_load(file))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot use {path}: {error}") from None


def _refuse_repeats(what: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"The {what} {name!r} is given {count} times. Each must be different.")
