"""`skate run`: what `python` does with a script or module, with `ray` standing for Skate.

The program runs in this process. A second interpreter would be simpler, but would import Skate all over again.
"""

from __future__ import annotations

import builtins
import os
import pkgutil
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

import skate

SUMMARY = "Run an unmodified Ray program on Skate."
_USAGE = "Usage: skate run SCRIPT [ARGUMENTS]...\n       skate run -m MODULE [ARGUMENTS]..."
_HELP = f"""{_USAGE}

  {SUMMARY}

  The program runs as it would under `python`, and its exit code is the command's.
  `import ray` gives Skate in the program, in its workers and in their subprocesses."""


class HandOver(Exception):
    """A command ends by having these arguments run. Inside click, a program's Ctrl-C and errors would be rewritten."""

    def __init__(self, arguments: list[str]) -> None:
        self.arguments = arguments


def run(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help", *_]:
            print(_HELP)
        case [] | ["--"]:
            _fail(f"name a script or a module.\n{_USAGE}")
        case ["-m"]:
            _fail(f"-m needs the name of a module.\n{_USAGE}")
        case ["-m", module, *rest]:
            _run_as_main(["-m", *rest], module)
        case ["--", *argv]:
            _run_as_main(argv)
        case [option, *_] if option.startswith("-"):
            _fail(f"no such option: {option}. The program's own options go after its name.\n{_USAGE}")
        case _:
            _run_as_main(arguments)


def _run_as_main(argv: list[str], module: str | None = None) -> None:
    skate.alias_ray()
    sys.argv[:] = argv
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    path = os.path.abspath(argv[0])
    try:
        if module is not None:
            _set_first_path(os.getcwd())
            _run_module(module, set_argv=True)
        elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
            _set_first_path(path, always=True)
            _run_module("__main__", set_argv=False)
        else:
            _set_first_path(os.path.dirname(os.path.realpath(path)))
            _run_file(path, main)
    except BaseException as error:
        _hide_own_frames(error)
        raise


def _set_first_path(folder: str, always: bool = False) -> None:
    """Replace the entry that Python added for the `skate` command. Under PYTHONSAFEPATH it added none."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _run_file(path: str, main: ModuleType) -> None:
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        _fail(f"cannot open {path!r}: {error.strerror}.")
    vars(main).update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(main).update(__cached__=None)
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _run_module(name: str, set_argv: bool) -> None:
    import runpy

    # The interpreter's own entry for -m. `run_module` would take `__main__` away before threads and atexit hooks end.
    runpy._run_module_as_main(name, set_argv)  # type: ignore[attr-defined]


def _hide_own_frames(error: BaseException) -> None:
    """Trim the traceback when it is printed. The error still ends the interpreter, which knows what code to give."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    hook = sys.excepthook

    def report(kind: type[BaseException], value: BaseException, _: TracebackType | None) -> None:
        hook(kind, value.with_traceback(frames), frames)

    sys.excepthook = report


def _fail(message: str) -> NoReturn:
    print(f"skate run: {message}", file=sys.stderr)
    raise SystemExit(2)
