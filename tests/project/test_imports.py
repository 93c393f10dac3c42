"""Imports point one way, and `import skate` stays light."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = ROOT / "core"

FORBIDDEN = {
    "_wire": {"_client", "_worker", "_node", "_head"},
    "_node": {"_client", "_worker"},
    "_head": {"_client", "_worker"},
    "_client": {"_node", "_worker"},
    "_jobs": {"_http", "_node", "_head", "_worker"},
    "_http": {"_node", "_head", "_worker"},
}
BECOMES_THE_FORK_SERVER = Path("skate/_node/server_process.py")
BUILDS_ON = {
    "common": set(),
    "data": set(),
    "serve": set(),
    "train": set(),
    "tune": {"train"},
    "rl": {"train", "tune"},
    "fleet": {"data", "serve"},
}
HEAVY = {"asyncio", "click", "joblib", "numpy", "pandas", "psutil", "pyarrow", "pynvml", "ray", "torch", "zmq"}


def imports(node, package):
    """The dotted names that code imports when it runs, at any depth."""
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")):
            children = node.orelse
        case ast.Import():
            return {alias.name for alias in node.names}
        case ast.ImportFrom():
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return {f"{module}.{alias.name}" for alias in node.names}
        case _:
            children = ast.iter_child_nodes(node)
    return {name for child in children for name in imports(child, package)}


def importers(folder, targets):
    """The files in `folder` that import any of the packages named in `targets`."""
    files = list((CORE / folder).rglob("*.py"))
    assert files, f"{folder} has moved"
    return {
        path.relative_to(CORE)
        for path in files
        for name in imports(ast.parse(path.read_bytes()), ".".join(path.parent.relative_to(CORE).parts))
        if any(f"{name}.".startswith(f"{target}.") for target in targets)
    }


def test_every_form_of_import_is_seen():
    source = "import a.b\ndef f():\n from .. import c\nif TYPE_CHECKING:\n import d\nelse:\n from e import f"
    assert imports(ast.parse(source), "skate._wire") == {"a.b", "skate.c", "e.f"}


@pytest.mark.parametrize("part", FORBIDDEN)
def test_imports_point_one_way(part):
    for other in FORBIDDEN[part]:
        allowed = {BECOMES_THE_FORK_SERVER} if (part, other) == ("_node", "_worker") else set()
        assert importers(f"skate/{part}", [f"skate.{other}"]) == allowed


@pytest.mark.parametrize("library", BUILDS_ON)
def test_a_library_uses_only_the_public_core_and_the_libraries_below_it(library):
    """That is what lets it run on either engine."""
    used = {
        tuple(name.split("."))
        for path in (ROOT / library).rglob("*.py")
        for name in imports(ast.parse(path.read_bytes()), ".".join(path.parent.relative_to(ROOT / library).parts))
    }
    assert "ray" not in {parts[0] for parts in used}
    allowed = {library, *BUILDS_ON[library], "_common"}
    outside = {parts for parts in used if parts[0] == "skate" and not allowed & {*parts[1:2]}}
    assert not {parts for parts in outside if BUILDS_ON.keys() & {*parts[1:2]}}
    assert not {parts for parts in outside if any(re.match("_[a-z]", part) for part in parts)}


def test_the_core_imports_no_library_except_to_give_it_an_old_name():
    found = importers("skate", ["skate._common", *(f"skate.{library}" for library in BUILDS_ON)])
    assert {path.parent for path in found} == {Path("skate/util/sgd")}


def test_nothing_else_imports_the_alias_statically():
    assert not {path for path in importers("skate", ["skate._compat"]) if "_compat" not in path.parts}


def test_only_the_ray_engine_imports_ray():
    assert {path.parts[1] for path in importers("skate", ["ray"])} == {"_ray"}


@pytest.mark.parametrize("module", ["skate.job_submission", "skate._cli.commands", "skate._http.launch"])
def test_only_the_http_server_needs_the_dashboard_extra(module):
    loaded = subprocess.check_output([sys.executable, "-c", f"import {module}, sys; print(*sys.modules)"], text=True)
    assert not set(loaded.split()) & {"starlette", "uvicorn", "websockets", "yaml"}


def test_import_skate_loads_only_what_a_first_task_needs():
    loaded = subprocess.check_output([sys.executable, "-c", "import skate, sys; print(*sys.modules)"], text=True)
    unneeded = {f"skate.{part}" for part in ("_cli", "_compat", "_head", "_local", "_node", "_worker", "util")}
    assert not set(loaded.split()) & (HEAVY | unneeded)
