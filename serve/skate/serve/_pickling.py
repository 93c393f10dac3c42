"""Pickles a deployment's code and arguments, even where a web app or its globals resist that."""

from __future__ import annotations

import ast
import contextvars
import functools
import importlib
import inspect
import io
import linecache
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from skate import cloudpickle
from skate.serve._deployment import ASGI_APP, Application, Deployment
from skate.serve.handle import DeploymentHandle

_SCRIPT = "__serve_main__"
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}

ToHandle = Callable[[Application], DeploymentHandle[Any]]


def pickle_definition(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], to_handle: ToHandle) -> bytes:
    """Code travels by value where it can, as a task's does. Otherwise each replica imports the module that has it."""
    problem: Exception | None = None
    for pickler in (_ByValue, _ByName):
        file = io.BytesIO()
        try:
            pickler(file, to_handle).dump((target, args, kwargs))
        except _Unpicklable:
            raise  # one of the deployments that it is bound to
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError, AttributeError) as error:
            problem = problem or error
        else:
            return file.getvalue()
    raise _Unpicklable(
        f"Cannot send {target.__name__} to its replicas: {problem}. Make that value in its constructor or its app's "
        "lifespan, or give serve.ingress a function that makes the app. If it is a global, you can instead put "
        'serve.run under `if __name__ == "__main__":`, and each replica will run the rest of the script.'
    ) from problem


class _Unpicklable(TypeError):
    pass


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, to_handle: ToHandle) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._to_handle = to_handle

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Application:
            handle = self._to_handle(value)
            return DeploymentHandle, (handle.deployment_name, handle.app_name)
        if kind in _LOCKS:  # FastAPI has some
            return _new_lock, (_LOCKS[kind] is threading.RLock,)
        if kind is contextvars.ContextVar:
            return _new_variable, (value.name, *_default_of(value))
        if (kind.__module__, kind.__name__) == ("starlette.datastructures", "State"):  # it recurses when unpickled
            return _new_object, (kind, vars(value))
        if kind is types.CodeType:  # cloudpickle may drop the file's name, and so the source lines of tracebacks
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _ByName(_ByValue):
    def reducer_override(self, value: Any) -> Any:
        if (inspect.isclass(value) or inspect.isfunction(value)) and value is not _restore:
            app = vars(value).get(ASGI_APP, (None,))[0]
            if home := _home(value.__module__, value):
                # `serve.ingress(app)(Class)` may be called later than the import, or in another module.
                return _restore, (home, app and _home(value.__module__, app))
            if app is not None and (home := next(filter(None, (_home(name, app) for name in list(sys.modules))), None)):
                self._apps[id(app)] = home
        if home := self._apps.get(id(value)):
            return _restore, (home, None)
        return super().reducer_override(value)

    @functools.cached_property
    def _apps(self) -> dict[int, _Home]:
        return {}


_Home = tuple[str, str, tuple[str, str] | None]
"""A module, a name in it, and the script's path and text if the module is the script."""


def _home(module_name: str, value: object) -> _Home | None:
    module = sys.modules.get(module_name)
    if module is None:
        return None
    name = next((name for name, found in list(getattr(module, "__dict__", {}).items()) if _plain(found) is value), None)
    if name is None or module_name != "__main__":
        return (module_name, name, None) if name else None
    path = getattr(module, "__file__", "")
    source = "".join(linecache.getlines(path))
    guards = (node for node in ast.parse(source).body if isinstance(node, ast.If))
    return (module_name, name, (path, source)) if any("__main__" in ast.unparse(node.test) for node in guards) else None


def _plain(value: object) -> object:
    return value.func_or_class if type(value) is Deployment else value


def _restore(home: _Home, app: _Home | None) -> Any:
    module_name, name, script = home
    module = _run_script(*script) if script else importlib.import_module(module_name)
    found = _plain(getattr(module, name))
    if app:
        setattr(found, ASGI_APP, (_restore(app, None),))
    return found


@functools.cache
def _run_script(path: str, source: str) -> types.ModuleType:
    module = sys.modules[_SCRIPT] = types.ModuleType(_SCRIPT)
    module.__file__ = path
    exec(compile(source, path, "exec"), vars(module))
    return module


def _new_object(kind: type, attributes: dict[str, Any]) -> object:
    made: object = object.__new__(kind)
    vars(made).update(attributes)
    return made


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _default_of(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (contextvars.Context().run(variable.get),)
    except LookupError:
        return ()


def _new_variable(name: str, *default: Any) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)
