"""Finds what a config's `env` stands for. That happens in the driver, which alone knows what was registered there."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import gymnasium

from skate.rl.env import EnvContext
from skate.tune.registry import get_env_creator


@dataclass(frozen=True)
class EnvSource:
    name: str
    create: Callable[[EnvContext], Any]


def find_env(env: Any) -> EnvSource:
    if env is None:
        raise ValueError('There is no environment. Name one with config.environment("CartPole-v1").')
    if not isinstance(env, str):
        return EnvSource(getattr(env, "__name__", repr(env)), functools.partial(_call, env))
    if creator := get_env_creator(env):
        return EnvSource(env, functools.partial(_call, creator))
    module, _, name = env.rpartition(":")
    try:
        if module:
            pkgutil.resolve_name(f"{module}:")  # which registers its environments
        return EnvSource(env, functools.partial(_make, gymnasium.spec(name)))
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        reason = str(error)
    if module or "." in env:
        try:
            return EnvSource(env, functools.partial(_call, pkgutil.resolve_name(env)))
        except (AttributeError, ImportError, ValueError) as error:
            reason = f"{error}."
    raise ValueError(
        f"There is no environment {env!r}. {reason} Give a Gymnasium id with its version, a class or its import path, "
        "or a name that was passed to tune.register_env()."
    )


def _make(spec: Any, context: EnvContext) -> Any:
    return gymnasium.make(spec, **{"disable_env_checker": True, **context})  # runners check every step themselves


def _call(creator: Callable[..., Any], context: EnvContext) -> Any:
    """A class with no use for a config need not take one."""
    return creator(context) if context or signature(creator).parameters else creator()
