"""Whatever a task raises, its caller can tell what it was."""

import asyncio
import builtins
import json
import subprocess
import sys
import threading

import pytest

import skate
from probes import Counter, call, echo
from skate.exceptions import RayError, RayTaskError


@skate.remote
class AsyncCaller:
    async def call(self, function, *args):
        return function(*args)


def error_from(target, function):
    with pytest.raises(RayError) as caught:
        skate.get(target.remote(function), timeout=30)
    assert not isinstance(caught.value, skate.exceptions.GetTimeoutError)
    assert skate.get(target.remote(int), timeout=30) == 0
    return caught.value


def raising(make):
    def function():
        raise make()

    return function


@pytest.fixture(params=["task", "actor", "async actor"])
def target(request, cluster):
    return call if request.param == "task" else (Counter if request.param == "actor" else AsyncCaller).remote().call


def test_required_constructor_arguments(target):
    class HttpError(Exception):
        def __init__(self, status, *, url):
            super().__init__(f"{status} from {url}")
            self.status, self.url = status, url

    error = error_from(target, raising(lambda: HttpError(503, url="/health")))
    assert isinstance(error, HttpError)
    assert (error.status, error.url, str(error.cause)) == (503, "/health", "503 from /health")


def test_unpicklable_field(target):
    class Locked(Exception):
        def __init__(self):
            super().__init__("held elsewhere", threading.Lock())
            self.lock, self.owner = threading.Lock(), "ada"

    error = error_from(target, raising(Locked))
    assert isinstance(error, Locked)
    assert (error.owner, error.args[0]) == ("ada", "held elsewhere")


def test_chained_causes(target):
    def chained():
        try:
            try:
                {}["root"]
            except KeyError:
                int("middle")
        except ValueError as error:
            raise RuntimeError("top") from error

    error = error_from(target, chained)
    assert isinstance(error, RuntimeError)
    assert isinstance(error.cause.__cause__, ValueError)
    assert isinstance(error.cause.__cause__.__context__, KeyError)
    assert all(part in str(error) for part in ("KeyError: 'root'", "'middle'", "RuntimeError: top"))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_groups(target):
    group = builtins.ExceptionGroup
    error = error_from(target, raising(lambda: group("many", [KeyError("a"), group("inner", [OSError("b")])])))
    assert isinstance(error, group)
    assert error.exceptions[0].args == ("a",)
    assert error.subgroup(OSError).exceptions[0].exceptions[0].args == ("b",)


def test_stop_iteration(target):
    assert "StopIteration" in str(error_from(target, lambda: next(iter([]))))


def test_standard_library_errors_keep_their_fields(cluster):
    failed = error_from(call, lambda: subprocess.run(["sh", "-c", "exit 4"], check=True))
    assert isinstance(failed, subprocess.CalledProcessError)
    assert failed.returncode == 4
    assert error_from(call, lambda: json.loads("[1,\n]")).lineno in (1, 2)
    assert error_from(call, lambda: b"ab\xff".decode()).start == 2


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError])
def test_exits_end_the_task_but_not_its_caller(cluster, journal, kind):
    error = error_from(call, raising(lambda: kind(journal.write())))
    assert type(error) is RayTaskError
    assert type(error.cause) is kind
    assert error.cause.args == (1,)
    assert len(journal.read()) == 1


def test_class_that_refuses_subclasses_gives_a_plain_task_error(cluster):
    class Final(Exception):
        def __init_subclass__(cls):
            raise TypeError("final")

    error = error_from(call, raising(lambda: Final("sealed")))
    assert type(error) is RayTaskError
    assert isinstance(error.cause, Final)


def test_class_that_cannot_be_pickled_is_still_named(cluster):
    error = error_from(call, raising(lambda: type("Homemade", (Exception,), {"lock": threading.Lock()})("the reason")))
    assert "Homemade: the reason" in str(error)


def test_class_that_the_caller_cannot_import_is_still_named(cluster, tmp_path):
    def function():
        from worker_only import Exotic

        raise Exotic("the reason")

    (tmp_path / "worker_only.py").write_text("class Exotic(Exception): pass")
    target = call.options(runtime_env={"py_modules": [tmp_path / "worker_only.py"]})
    assert "Exotic: the reason" in str(error_from(target, function))


def test_broken_str_and_reduce(cluster):
    class Hostile(Exception):
        def __str__(self):
            raise RuntimeError("no text")

        def __reduce__(self):
            raise RuntimeError("no pickle")

    assert "Hostile" in str(error_from(call, raising(Hostile)))


def test_cyclic_chain(cluster):
    def cyclic():
        first, second = KeyError("first"), OSError("second")
        first.__cause__, second.__cause__ = second, first
        raise first

    assert isinstance(error_from(call, cyclic), KeyError)


def test_huge_message_and_deep_stack(cluster):
    def bottomless():
        return bottomless()

    assert len(error_from(call, raising(lambda: ValueError("x" * 5_000_000))).cause.args[0]) == 5_000_000
    assert isinstance(error_from(call, bottomless), RecursionError)


def test_text_that_is_not_valid_unicode(cluster):
    error = error_from(call, raising(lambda: ValueError("bad name \udcff")))
    assert error.cause.args == ("bad name \udcff",)


def test_awkward_error_passes_through_dependents_and_parents(cluster):
    class Needy(Exception):
        def __init__(self, first, second):
            super().__init__(first)
            self.second, self.lock = second, threading.Lock()

    error = error_from(call, lambda: skate.get(echo.remote(call.remote(raising(lambda: Needy(1, 2))))))
    assert isinstance(error, Needy)
    assert error.second == 2


def test_exception_whose_attribute_lookups_raise(cluster):
    class Response(Exception):
        def __getattr__(self, name):
            return {}[name]

    def fail():
        raise Response("the server said no")

    for ref in (call.remote(fail), Counter.remote().call.remote(fail), AsyncCaller.remote().call.remote(fail)):
        with pytest.raises(RayTaskError, match="Response: the server said no"):
            skate.get(ref, timeout=20)
