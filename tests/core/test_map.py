import itertools
import time

import pytest

import skate
from skate._map import ChunkSizer
from support import until

pytestmark = pytest.mark.conformance


@pytest.fixture(params=["processes", "local_mode"])
def either(request, start):
    return start(local_mode=request.param == "local_mode")


def task_id(_):
    return skate.get_runtime_context().get_task_id()


@pytest.mark.parametrize("items", [[], range(-5000, 0)])
def test_results_keep_their_order(either, items):
    expected = list(map(abs, items))
    assert list(skate.map(abs, items)) == list(skate.map(skate.remote(abs), iter(items))) == expected


def test_a_remote_functions_options_and_name_are_kept(either):
    @skate.remote(num_cpus=0.5)
    def describe(item):
        context = skate.get_runtime_context()
        return item, context.get_task_name(), context.get_assigned_resources()

    assert list(skate.map(describe, [skate.put(1)])) == [(1, "describe", {"CPU": 0.5})]


def test_tiny_work_is_chunked(either):
    assert len(set(skate.map(task_id, range(5000)))) < 1000


def test_large_results_keep_their_chunks_small(either):
    class Large(str):
        nbytes = 10**7

    ids = skate.map(lambda item: Large(task_id(item)), range(100))
    assert len(set(ids)) >= 50


def test_a_given_chunk_size_is_used(either):
    ids = skate.map(task_id, range(8), chunk_size=3)
    assert [len(list(chunk)) for _, chunk in itertools.groupby(ids)] == [3, 3, 2]


def test_an_endless_input_is_read_only_so_far_ahead(either):
    numbers = itertools.count()
    results = skate.map(abs, numbers, chunk_size=5, max_in_flight=3)
    assert repr(numbers) == "count(0)"
    assert next(results) == 0
    assert next(numbers) == 15


@pytest.mark.parametrize("chunk_size", [1, 4])
def test_an_error_arrives_after_the_results_before_it(either, chunk_size):
    results = skate.map(lambda number: 6 // number, [3, 2, 0, 1], chunk_size=chunk_size)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError, match="6 // number") as caught:
        next(results)
    assert isinstance(caught.value, skate.exceptions.RayTaskError)


def test_an_error_in_the_input_does_too(either):
    results = skate.map(abs, (6 // number for number in [3, 2, 0]), chunk_size=4)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_retries_apply_to_each_item(either):
    @skate.remote(retry_exceptions=True, max_retries=1)
    def fail_once(number):
        if skate.util.kv.put(str(number), b"", overwrite=False):
            raise OSError
        return number

    assert list(skate.map(fail_once, range(50))) == list(range(50))
    with pytest.raises(ValueError, match="retry_exceptions"):
        skate.map(fail_once, [], chunk_size=2)


def test_abandoning_it_cancels_the_rest(cluster, journal):
    def nap(seconds):
        journal.write(seconds)
        time.sleep(seconds)

    for _ in skate.map(nap, [0, *[100] * 20]):
        journal.wait_for(3)  # the first has finished, and both CPUs are asleep
        break
    until(lambda: skate.available_resources().get("CPU") == 2)


def test_it_can_be_abandoned_after_shutdown(cluster):
    results = skate.map(time.sleep, [0, 100])
    next(results)
    skate.shutdown()
    results.close()
    assert not skate.is_initialized()


def test_it_nests(cluster):
    assert list(skate.map(lambda count: sum(skate.map(abs, range(count))), range(5))) == [0, 0, 1, 3, 6]


def test_progress_is_shown_on_standard_error(either, capsys):
    list(skate.map(abs, range(1200), progress=True))
    list(skate.map(abs, iter(range(7)), progress=True))
    output = capsys.readouterr()
    assert f"abs [{'#' * 24}] 1,200/1,200 in " in output.err
    assert "abs 7 in " in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (3, {}, "function"),
        (skate.remote(dict), {}, "ActorPool"),
        (lambda first, second: None, {}, "second"),
        (lambda item: (yield item), {}, "generator"),
        (abs, {"chunk_size": 0}, "chunk_size"),
        (abs, {"max_in_flight": 0}, "max_in_flight"),
    ],
)
def test_a_bad_argument_fails_at_the_call(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        skate.map(fn, [1], **options)


def sizes_for(seconds_each, sizer):
    for seconds in seconds_each:
        sizer.record(size := sizer.size(None), size * seconds)
        yield size


def test_chunks_grow_by_steps_and_shrink_at_once():
    assert list(sizes_for([1e-6] * 4 + [1] * 2, ChunkSizer(2))) == [1, 4, 16, 64, 256, 1]


def test_chunks_settle_at_the_target_time_and_shrink_near_the_end():
    sizer = ChunkSizer(2)
    assert list(sizes_for([1e-4] * 10, sizer))[-1] == pytest.approx(200, abs=1)
    assert (sizer.size(40), sizer.size(1)) == (10, 1)
