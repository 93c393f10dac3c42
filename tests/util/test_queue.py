import asyncio
import queue

import pytest

import skate
from skate.util.queue import Empty, Full, Queue

pytestmark = pytest.mark.conformance


def test_items_leave_in_order(either):
    items = Queue(maxsize=3)
    assert items.empty()
    for item in (None, [], "last"):
        items.put(item)
    assert (items.full(), items.qsize(), items.size(), len(items)) == (True, 3, 3, 3)
    assert [items.get(), items.get_nowait(), items.get(timeout=0)] == [None, [], "last"]


@pytest.mark.parametrize("patience", [{"block": False}, {"timeout": 0}, {"timeout": 0.01}])
def test_giving_up_raises_the_standard_errors(either, patience):
    items = Queue(maxsize=1)
    with pytest.raises(queue.Empty) as caught:
        items.get(**patience)
    assert type(caught.value) is Empty
    items.put_nowait(1)
    with pytest.raises(queue.Full):
        items.put(2, **patience)
    assert items.get_nowait_batch(len(items)) == [1]


def test_batches_are_all_or_nothing(either):
    items = Queue(maxsize=3)
    items.put_nowait_batch(iter([1, 2]))
    with pytest.raises(Full):
        items.put_nowait_batch([3, 4])
    with pytest.raises(Empty):
        items.get_nowait_batch(3)
    assert items.get_nowait_batch(2) == [1, 2]


def test_tasks_share_a_queue(cluster):
    items = Queue(maxsize=2)
    consume = skate.remote(lambda items: list(iter(items.get, None)))
    consumers = [consume.remote(items) for _ in range(3)]
    for item in [*range(50), None, None, None]:
        items.put(item)
    assert sorted(item for share in skate.get(consumers) for item in share) == list(range(50))


def test_many_waiters_do_not_block_a_put(either):
    async def main(items):
        waiters = [asyncio.create_task(items.get_async()) for _ in range(1100)]
        await asyncio.sleep(0)
        items.put_nowait_batch(range(1099))
        await items.put_async(1099)
        return await asyncio.gather(*waiters)

    assert sorted(asyncio.run(main(Queue()))) == list(range(1100))


def test_a_cancelled_get_takes_no_item(either):
    items = Queue()
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(items.get_async(), 0.05))
    assert items.empty()
    items.put("kept")
    assert items.get(timeout=20) == "kept"


@pytest.mark.parametrize("force", [False, True])
def test_shutdown_ends_the_actor(either, force):
    items = Queue(actor_options={"name": "items"})
    assert skate.get_actor("items") == items.actor
    items.shutdown(force=force)
    with pytest.raises(skate.exceptions.RayActorError):
        items.get()
