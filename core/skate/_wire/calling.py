"""The rules for a call's arguments and results, which hold on every engine."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Sequence
from typing import Any, cast

from skate._engine import Args, Kwargs
from skate._refs import ObjectRef

Slots = Sequence[int | str]
"""The positions and names of the arguments that were refs."""


def take_out_refs(args: Args, kwargs: Kwargs) -> tuple[tuple[list[Any], Kwargs, Slots], list[ObjectRef[Any]]]:
    positional, named = list(args), dict(kwargs)
    slots: list[int | str] = []
    refs = []
    for position, value in enumerate(args):
        if type(value) is ObjectRef:
            positional[position] = None
            slots.append(position)
            refs.append(value)
    for name, value in kwargs.items():
        if type(value) is ObjectRef:
            named[name] = None
            slots.append(name)
            refs.append(value)
    return (positional, named, slots), refs


def fill_in(call: tuple[Any, Any, Slots], inputs: Sequence[Any]) -> tuple[Sequence[Any], Kwargs]:
    """Put values where `take_out_refs` found their refs."""
    args, kwargs, slots = call
    for slot, value in zip(slots, inputs, strict=False):
        (args if type(slot) is int else kwargs)[slot] = value
    return args, kwargs


def exactly(name: str, count: int, values: Any) -> Sequence[Any]:
    """The results of a call that has `num_returns=count`, from the sequence or generator that it returned."""
    if inspect.isgenerator(values):
        values = list(itertools.islice(values, count + 1))
    if not hasattr(values, "__len__"):
        raise ValueError(f"{name}() has num_returns={count}, but returned one {type(values).__name__}.")
    if len(values) != count:
        raise ValueError(f"{name}() has num_returns={count}, but returned {len(values)} values.")
    return list(values)


def as_generator(name: str, items: Any) -> Generator[Any, None, None]:
    """The items of a streaming call, for a thread that runs no event loop."""
    return _one_by_one(items) if inspect.isasyncgen(items) else _checked(name, items)


def as_async_generator(name: str, items: Any) -> AsyncGenerator[Any, None]:
    """The items of a streaming call, on an event loop."""
    return cast(AsyncGenerator[Any, None], items) if inspect.isasyncgen(items) else _in_turns(name, items)


async def gathered(items: AsyncIterator[Any]) -> Generator[Any, None, None]:
    listed = [item async for item in items]
    return (item for item in listed)


def _checked(name: str, items: Any) -> Generator[Any, None, None]:
    if not isinstance(items, Iterator):
        raise TypeError(f'{name}() has num_returns="streaming", but returned a {type(items).__name__}.')
    yield from items


def _one_by_one(items: AsyncIterator[Any]) -> Generator[Any, None, None]:
    import asyncio

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            while True:
                yield loop.run_until_complete(anext(items))
        except StopAsyncIteration:
            pass
        finally:
            loop.run_until_complete(loop.shutdown_asyncgens())


async def _in_turns(name: str, items: Any) -> AsyncGenerator[Any, None]:
    import asyncio

    with contextlib.closing(_checked(name, items)) as generator:
        for item in generator:
            yield item
            await asyncio.sleep(0)
