"""Attaches data and resources to trainables."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

from skate.tune.trainable import Trainable

RESOURCES = "_tune_resources"
"""An attribute, so that `functools.wraps` carries it over to a user's own wrapper."""


def is_class(trainable: Any) -> TypeGuard[type[Trainable]]:
    return isinstance(trainable, type) and issubclass(trainable, Trainable)


def name_of(trainable: Any) -> str:
    while isinstance(trainable, functools.partial) and not hasattr(trainable, "__name__"):
        trainable = trainable.func
    return str(getattr(trainable, "__name__", type(trainable).__name__)).strip("<>")


def resources_of(trainable: Any) -> Any:
    if isinstance(trainable, functools.partial) and not hasattr(trainable, RESOURCES):
        return resources_of(trainable.func)
    return getattr(trainable, RESOURCES, None)


def with_parameters(trainable: Any, /, **parameters: Any) -> Any:
    """Give a function, or a class's `setup`, further keyword arguments. They are stored once for all trials."""
    if not is_class(trainable):
        return _partial("with_parameters", trainable, parameters)
    base = trainable

    def setup(self: Trainable, config: dict[str, Any]) -> None:
        base.setup(self, config, **parameters)

    return _subclass(base, {"setup": setup})


def with_resources(trainable: Any, resources: Any) -> Any:
    """Say what each trial holds: a dict, a `PlacementGroupFactory`, or a function from the config to either."""
    from skate.tune._resources import as_request

    request = resources if callable(resources) else as_request(resources)
    if is_class(trainable):
        return _subclass(trainable, {RESOURCES: request})
    wrapper = _partial("with_resources", trainable, {})
    setattr(wrapper, RESOURCES, request)
    return wrapper


def _subclass(base: type[Trainable], members: dict[str, Any]) -> Any:
    return type(base)(base.__name__, (base,), members)  # type: ignore[misc]


def _partial(caller: str, function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"{caller} needs a function or a Trainable class, not {function!r}. A trainer takes its data in "
            "train_loop_config or datasets, and its resources in scaling_config."
        )
    try:
        inspect.signature(function).bind_partial({}, **parameters)
    except TypeError as error:
        raise TypeError(f"{name_of(function)} cannot take a config and {sorted(parameters)}: {error}.") from None
    wrapper = functools.partial(function, **parameters)
    vars(wrapper).update({"__name__": name_of(function), RESOURCES: resources_of(function)})
    return wrapper
