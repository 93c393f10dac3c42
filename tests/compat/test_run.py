"""`skate run` is held against `python` itself: the same program must do the same under both."""

import os
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import skate

SKATE = str(Path(sysconfig.get_path("scripts"), "skate"))

SELF_PORTRAIT = """
import atexit, pickle, sys

class Local: ...

def portray():
    main = sys.modules["__main__"]
    print(__name__, sys.argv, sys.path[0], __package__, __spec__ and __spec__.name, __doc__, type(__builtins__))
    print(vars(main) is globals(), type(__loader__), type(pickle.loads(pickle.dumps(Local()))))

print(__file__, sorted(set(globals()) - {"__annotations__"}))
portray()
atexit.register(portray)
"""


@pytest.fixture
def launch(tmp_path):
    def launch(*command, **env):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, input="in")
        return done.returncode, done.stdout, done.stderr

    return launch


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").touch()
    (tmp_path / "app/tool.py").write_text(SELF_PORTRAIT)
    (tmp_path / "app/__main__.py").write_text(SELF_PORTRAIT)
    (tmp_path / "link").symlink_to("app/tool.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SELF_PORTRAIT)


@pytest.mark.parametrize("safe_path", ["", "1"])
@pytest.mark.parametrize("target", ["app/tool.py", "link", "app", "app.zip", "-m app", "-m app.tool", "-- link"])
def test_a_program_sees_what_it_would_under_python(launch, programs, target, safe_path):
    arguments = [*target.split(), "--help", "-m", "--", "two words"]
    env = {"PYTHONSAFEPATH": safe_path, "PYTHONPATH": "."}
    expected = launch(sys.executable, *arguments, **env)
    assert expected[0] == 0
    assert launch(SKATE, "run", *arguments, **env) == expected


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("print(input())", 0),
        ("import sys; sys.exit(7)", 7),
        ("raise SystemExit('goodbye')", 1),
        ("def fail():\n    1 / 0\n\ntry:\n    fail()\nexcept Exception as e:\n    raise ValueError('why') from e", 1),
        ("this is not ( python", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import sys, traceback\nsys.excepthook = lambda *error: print(traceback.format_tb(error[2]))\n1 / 0", 1),
        ("def f(x: int): ...\nprint(f.__annotations__)", 0),
        ("# coding: latin-1\nprint(ord('é'))", 0),
        ("import threading\nthreading.Thread(target=lambda: (threading.main_thread().join(), print(1))).start()", 0),
    ],
)
@pytest.mark.parametrize("target", ["program.py", "-m program"])
def test_a_program_ends_as_it_would_under_python(launch, tmp_path, source, code, target):
    (tmp_path / "program.py").write_text(source, encoding="latin-1")
    expected = launch(sys.executable, *target.split())
    assert expected[0] == code
    assert launch(SKATE, "run", *target.split()) == expected


def test_python_dash_m_skate_is_the_same_command(launch, programs):
    assert launch(sys.executable, "-m", "skate", "run", "link", "x") == launch(sys.executable, "link", "x")


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        ("run", 2, "name a script"),
        ("run -m", 2, "-m needs the name"),
        ("run --fast x.py", 2, "no such option: --fast"),
        ("run absent.py", 2, "absent.py': No such file"),
        ("run -m absent", 1, "No module named absent"),
        ("rnu x.py", 2, "No such command 'rnu'"),
    ],
)
def test_a_bad_command_line_is_explained(launch, arguments, code, complaint):
    actual, _, errors = launch(SKATE, *arguments.split())
    assert actual == code
    assert complaint in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("arguments", "text"),
    [("--help", "Run an unmodified Ray program"), ("run --help", "-m MODULE"), ("--version", skate.__version__)],
)
def test_help_and_version(launch, arguments, text):
    code, output, _ = launch(SKATE, *arguments.split())
    assert code == 0
    assert text in output


def test_run_loads_nothing_that_only_other_commands_need(launch, tmp_path):
    (tmp_path / "program.py").write_text("import ray, sys; print({'click', 'importlib.metadata'} & set(sys.modules))")
    assert launch(SKATE, "run", "program.py") == (0, "set()\n", "")
