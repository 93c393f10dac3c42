import os
import pickle
import threading
import traceback
from pathlib import Path

import pytest

import skate
from probes import Counter, call, echo, fail, held
from skate import exceptions
from skate.exceptions import RayError, RayTaskError
from support import run_script, until

pytestmark = pytest.mark.conformance


def error_of(ref):
    with pytest.raises(RayError) as caught:
        skate.get(ref, timeout=30)
    return caught.value


@pytest.mark.parametrize(
    ("name", "base"),
    [
        *((name, RayError) for name in exceptions.__all__),
        ("ActorDiedError", exceptions.RayActorError),
        ("ActorUnavailableError", exceptions.RayActorError),
        ("GetTimeoutError", TimeoutError),
        ("ActorAlreadyExistsError", ValueError),
        ("AuthenticationError", ConnectionError),
        ("OwnerDiedError", exceptions.ObjectLostError),
    ],
)
def test_except_clauses_catch_what_they_do_on_ray(name, base):
    assert issubclass(getattr(exceptions, name), base)


def test_error_is_both_a_task_error_and_its_own_class(cluster):
    error = error_of(fail.remote("the reason"))
    assert isinstance(error, RayTaskError)
    assert isinstance(error, ValueError)
    assert type(error).__name__ == "RayTaskError(ValueError)"
    assert type(error.cause) is ValueError
    assert error.cause.args == error.args == ("the reason",)


def test_attributes_of_the_cause_are_within_reach(cluster, tmp_path):
    error = error_of(call.remote(open, str(tmp_path / "absent")))
    assert isinstance(error, FileNotFoundError)
    assert (error.errno, error.filename) == (2, str(tmp_path / "absent"))


def test_message_holds_the_remote_traceback_and_none_of_skates_frames(cluster):
    def innermost():
        return 1 / 0

    def outer():
        return skate.get(call.remote(innermost))

    text = str(error_of(call.remote(outer)))
    for part in ("in outer", "in innermost", "return 1 / 0", "ZeroDivisionError"):
        assert part in text
    assert str(Path(skate.__file__).parent) not in text


def test_local_traceback_ends_at_get(cluster):
    frames = traceback.extract_tb(error_of(fail.remote()).__traceback__)
    assert [frame.name for frame in frames] in (["error_of"], ["error_of", "get"])


def test_error_passes_through_nested_tasks_as_its_own_class(cluster):
    error = error_of(call.remote(lambda: skate.get(call.remote(lambda: skate.get(fail.remote("deep"))))))
    assert type(error).__name__ == "RayTaskError(ValueError)"
    assert "deep" in str(error)


def test_failed_input_fails_the_dependent_without_running_it(cluster, journal):
    error = error_of(call.options(retry_exceptions=True).remote(journal.write, fail.remote("upstream")))
    assert isinstance(error, ValueError)
    assert "upstream" in str(error)
    assert journal.read() == []


def test_get_raises_without_waiting_for_the_rest(cluster, gate):
    with pytest.raises(ValueError, match="it broke"):
        skate.get([held.remote(gate), fail.remote()], timeout=20)


def test_every_get_and_every_return_raises(cluster):
    first, second = fail.options(num_returns=2).remote("again")
    assert all("again" in str(error_of(ref)) for ref in (first, second, first))


def test_returned_exception_is_a_value(cluster):
    assert skate.get(echo.remote(ValueError("just data"))).args == ("just data",)
    caught = error_of(fail.remote("caught"))
    assert isinstance(skate.get(skate.put(caught)), ValueError)


def test_error_survives_pickling(cluster):
    error = error_of(fail.remote())
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), str(error))


def test_unpicklable_argument_is_named(cluster):
    with pytest.raises(TypeError, match=r"value\['guard'\].*lock"):
        echo.remote({"fine": 1, "guard": threading.Lock()})
    with pytest.raises(TypeError, match=r"amount.*lock"):
        Counter.remote().add.remote(threading.Lock())
    with pytest.raises(TypeError, match="lock"):
        skate.put([threading.Lock()])
    assert skate.get(echo.remote(1)) == 1


def test_unpicklable_captured_variable_is_named(cluster):
    database_guard = threading.Lock()

    @skate.remote
    def query():
        return database_guard.locked()

    with pytest.raises(TypeError, match=r"query.*database_guard"):
        query.remote()


def test_unpicklable_result_fails_the_task(cluster):
    assert "lock" in str(error_of(call.remote(lambda: threading.Lock())))


def test_argument_that_cannot_be_unpickled_fails_the_task(cluster):
    class Cursed:
        def __reduce__(self):
            return int, ("not a number",)

    assert "not a number" in str(error_of(echo.remote(Cursed())))
    assert skate.get(echo.remote(1)) == 1


def test_module_that_workers_lack_is_named(tmp_path):
    source = """
        import sys, types, skate
        module = sys.modules["only_in_the_driver"] = types.ModuleType("only_in_the_driver")
        module.__file__ = "only_in_the_driver.py"
        skate.get(skate.remote(lambda: module).remote())
    """
    result = run_script(tmp_path, source, check=False)
    assert result.returncode == 1
    assert "No module named 'only_in_the_driver'" in result.stderr


@pytest.mark.not_on_ray("Ray writes its reports to standard error")
def test_error_that_nobody_reads_is_logged(cluster, caplog):
    error_of(fail.remote("was read"))
    skate.wait([fail.remote("never read")])
    until(lambda: "never read" in caplog.text)
    assert "was read" not in caplog.text


@pytest.mark.parametrize("silenced", [False, True])
def test_unread_errors_can_be_silenced(tmp_path, silenced):
    source = """
        import skate
        skate.wait([skate.remote(lambda: {}["never read"]).remote()])
        skate.get(skate.remote(lambda: __import__("time").sleep(0.5)).remote())
    """
    result = run_script(tmp_path, source, env={"RAY_IGNORE_UNHANDLED_ERRORS": "1"} if silenced else {})
    assert ("never read" in result.stderr) != silenced


@pytest.mark.one_node
@pytest.mark.not_on_ray("Ray writes its reports to standard error")
def test_crashes_and_failed_constructors_that_nobody_reads_are_reported(cluster, caplog):
    @skate.remote
    class Broken:
        def __init__(self):
            raise ValueError("never built")

    killed = Counter.remote()
    skate.kill(killed)
    skate.wait([killed.add.remote()])
    skate.wait([call.options(max_retries=0).remote(os._exit, 3)])
    skate.wait([echo.options(num_cpus=100).remote()])
    until(lambda: all(text in caplog.text for text in ("exit code 3", "never be scheduled")))
    assert "skate.kill()" not in caplog.text
    broken = Broken.remote()
    skate.get(skate.util.actor_death(broken))
    del broken
    until(lambda: "never built" in caplog.text)
