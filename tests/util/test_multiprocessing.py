import itertools
import multiprocessing
import operator
import os
import threading
import time

import pytest

import skate
from skate.util.multiprocessing import Pool
from support import is_gone, run_script, until

pytestmark = pytest.mark.conformance


@pytest.fixture
def pool(either):
    with Pool(2) as pool:
        yield pool
    pool.join()


def test_calls_match_plain_python(pool):
    assert pool.map(abs, range(-20, 0)) == list(range(20, 0, -1))
    assert pool.map(abs, []) == list(pool.imap(abs, [])) == []
    assert pool.starmap(pow, [(2, 3), (3, 2)], chunksize=5) == [8, 9]
    assert list(pool.imap(abs, iter([-1, -2, -3]), chunksize=2)) == [1, 2, 3]
    assert sorted(pool.imap_unordered(abs, range(-5, 0))) == [1, 2, 3, 4, 5]
    assert pool.apply(int, ("11",), {"base": 2}) == pool.apply(int, ("11",), kwargs={"base": 2}) == 3


def test_callbacks_run_before_the_result_is_ready(pool):
    seen = []
    assert pool.map_async(abs, [-1, -2], callback=seen.append).get() == [1, 2]
    failed = pool.apply_async(operator.truediv, (1, 0), callback=seen.append, error_callback=seen.append)
    failed.wait()
    assert (failed.ready(), failed.successful()) == (True, False)
    assert seen[0] == [1, 2]
    assert list(map(type, seen[1:])) == [ZeroDivisionError]


def test_errors_keep_their_class_and_show_their_traceback(pool):
    with pytest.raises(ZeroDivisionError) as caught:
        pool.map(lambda number: 1 / number, [1, 0])
    assert caught.type is ZeroDivisionError
    assert "1 / number" in str(caught.value.__cause__)
    with pytest.raises(TypeError, match="lock"):
        pool.apply(id, (threading.Lock(),))


def test_imap_goes_on_after_an_error(pool):
    def numbers():
        yield from (0, 1)
        raise KeyError

    results = pool.imap(lambda number: 1 / number, numbers())
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert next(results) == 1
    with pytest.raises(KeyError):
        next(results)
    assert list(results) == []


def test_imap_takes_an_endless_iterator(pool):
    assert list(itertools.islice(pool.imap(abs, itertools.count()), 5)) == [0, 1, 2, 3, 4]


def test_close_lets_the_work_finish(pool):
    results = pool.imap(abs, range(10))
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pool.close()
    pool.join()
    assert list(results) == list(range(10))
    with pytest.raises(ValueError, match="not running"):
        pool.map(abs, [1])


def test_terminate_ends_workers_and_fails_unfinished_results(cluster):
    with Pool(1) as pool:
        pid = pool.apply(os.getpid)
        results = [pool.apply_async(time.sleep, (100,)) for _ in range(2)]
        with pytest.raises(multiprocessing.TimeoutError):
            results[0].get(0.01)
    for result in results:
        with pytest.raises(skate.exceptions.RayError):
            result.get()
    until(lambda: is_gone(pid))


def test_a_dropped_pool_ends_its_workers(cluster):
    pid = Pool(1).apply(os.getpid)
    until(lambda: is_gone(pid))


def test_a_dead_worker_fails_its_call_and_is_replaced(cluster):
    with Pool(1) as pool:
        with pytest.raises(skate.exceptions.ActorDiedError):
            pool.apply(os._exit, (1,))
        assert pool.apply(abs, (-1,)) == 1


def test_maxtasksperchild_replaces_workers(cluster):
    with Pool(1, maxtasksperchild=2) as pool:
        first, second, third = pool.map(lambda _: os.getpid(), range(3), chunksize=1)
    assert first == second != third


def test_remote_args_reach_the_workers(either):
    with Pool(1, ray_remote_args={"num_cpus": 0.5}) as pool:
        assert pool.apply(lambda: skate.get_runtime_context().get_assigned_resources()) == {"CPU": 0.5}


def test_a_failing_initializer_fails_the_calls(either):
    with Pool(1, operator.truediv, (1, 0)) as pool, pytest.raises(skate.exceptions.ActorDiedError, match="by zero"):
        pool.apply(abs, (1,))


def test_a_scripts_functions_see_the_globals_that_the_initializer_set(tmp_path):
    source = """
        from skate.util.multiprocessing import Pool

        total = None

        def prepare(start):
            global total
            total = start

        def add(number):
            global total
            total += number
            return total

        with Pool(1, prepare, (100,)) as pool:
            print(pool.map(add, [1, 2, 3], chunksize=1), pool.apply(add, (4,)))
    """
    assert run_script(tmp_path, source).stdout == "[101, 103, 106] 110\n"


@pytest.mark.parametrize("option", [{"processes": 0}, {"maxtasksperchild": 0}, {"context": "spawn"}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Pool(**option)
