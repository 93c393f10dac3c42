"""Prints Skate's public names, signatures, flags and routes. `public.txt` is its output, which test_public.py holds."""

import importlib
import inspect
import re
from pathlib import Path

import click
import msgspec

import skate
from skate._cli.commands import skate as commands
from skate._http.app import make_app
from skate._http.dashboard import Dashboard
from skate.fleet import _service
from skate.serve._proxy.pages import PAGES

_PRIVATE_ROUTES = re.compile(r"/api/dashboard/|.*\.(js|css)$")


def modules():
    files = (path.relative_to(root) for root in map(Path, skate.__path__) for path in root.rglob("*.py"))
    parts = {("skate", *path.with_suffix("").parts) for path in files}
    names = {".".join(one).removesuffix(".__init__") for one in parts}
    return sorted(name for name in names if "._" not in name)


def signature(function):
    """Without annotations, and with only the defaults that every Python prints alike."""

    def shown(parameter):
        is_plain = parameter.default is parameter.empty or isinstance(parameter.default, str | int | float | None)
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else ...)

    return str(inspect.Signature(list(map(shown, inspect.signature(function).parameters.values())))).replace(
        "Ellipsis", "..."
    )


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("skate.")


def members(name, cls, public):
    """Those of a public base are under its own name."""
    if issubclass(cls, msgspec.Struct):
        yield name + signature(cls)
    bases = [base for base in cls.__mro__[1:] if base in public]
    yield from (f"{name} extends {public[base]}" for base in bases[:1])
    private = [
        one for one in reversed(cls.__mro__) if is_ours(one) and not any(issubclass(base, one) for base in bases)
    ]
    own = {key: value for base in private for key, value in vars(base).items()}
    for key, value in sorted(own.items()):
        function = getattr(value, "__func__", value)
        if key in ("__init__", "__call__") or not key.startswith("_"):
            yield f"{name}.{key}" + (signature(function) if inspect.isfunction(function) else "")


def names():
    """What has several names is described under the shortest."""
    loaded = map(importlib.import_module, modules())
    values = {
        f"{one.__name__}.{key}": getattr(one, key) for one in loaded for key in sorted(vars(one).get("__all__", ()))
    }
    code = {name: value for name, value in values.items() if inspect.isfunction(value) or inspect.isclass(value)}
    public = {
        code[name]: name
        for name in sorted(code, key=lambda name: (".air." in name, name.count("."), name), reverse=True)
    }
    for name, value in values.items():
        if name not in code:
            yield name
        elif public[value] != name:
            yield f"{name} is {public[value]}"
        elif inspect.isclass(value):
            yield from (name, *members(name, value, public))
        else:
            yield name + signature(value)


def flags(command, line):
    yield " ".join([line, *(one.name.upper() for one in command.params if isinstance(one, click.Argument))])
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"{line} {flag}" for flag in sorted([*option.opts, *option.secondary_opts]))
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from flags(command.get_command(None, name), f"{line} {name}")


def routes():
    for route in make_app(None, Dashboard("", None), "").routes:
        if not _PRIVATE_ROUTES.match(route.path):
            yield from (
                f"{method} {route.path}"
                for method in sorted(getattr(route, "methods", ["WEBSOCKET"]))
                if method != "HEAD"
            )
    yield from (f"serve: GET {path.decode()}" for path in PAGES)
    cases = re.findall(r'case "([A-Z]+)", "(.*)":', inspect.getsource(_service))
    yield from (f"fleet: {method} {path or '/'}" for method, path in cases)


if __name__ == "__main__":
    print(*names(), *flags(commands, "$ skate"), *routes(), sep="\n")
