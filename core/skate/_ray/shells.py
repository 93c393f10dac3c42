"""The functions and classes that Ray runs. Each wraps one of the user's, and hands its calls to `worker`.

A worker unpickles them before it has Skate, so they are local definitions that use nothing but their closures.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any

from skate._ray.values import Packed

Loader = Callable[[], ModuleType]


def task_shell(load: Loader, name: str, definition: Packed, streams: bool) -> Any:
    runners: list[Any] = []

    def runner() -> Any:
        if not runners:
            runners.append(load().Task(definition))
        return runners[0]

    def call(work: bytes, arguments: Packed, *inputs: Packed) -> Any:
        return runner().call(work, arguments, inputs)

    def stream(work: bytes, arguments: Packed, *inputs: Packed) -> Iterator[Packed]:
        yield from runner().stream(work, arguments, inputs)

    return _named(stream if streams else call, name)


def actor_shell(load: Loader, name: str, definition: Packed, interface: bytes, is_async: bool) -> Any:
    class Shell:
        def __init__(self, arguments: Packed, *inputs: Packed) -> None:
            self.actor = load().Actor(definition, interface, arguments, inputs)

        if is_async:

            async def call(self, work: bytes, arguments: Packed, *inputs: Packed) -> Any:
                return await self.actor.call_async(work, arguments, inputs)

            async def stream(self, work: bytes, arguments: Packed, *inputs: Packed) -> AsyncIterator[Packed]:
                items = self.actor.stream_async(work, arguments, inputs)
                try:
                    async for item in items:
                        yield item
                finally:
                    await items.aclose()

        else:

            def call(self, work: bytes, arguments: Packed, *inputs: Packed) -> Any:  # type: ignore[misc]
                return self.actor.call(work, arguments, inputs)

            def stream(self, work: bytes, arguments: Packed, *inputs: Packed) -> Iterator[Packed]:  # type: ignore[misc]
                yield from self.actor.stream(work, arguments, inputs)

        def skate_interface(self, pickled: bytes = interface) -> None:
            """Never called. Handles know its signature, so one found by name need not ask a busy actor."""

        def __ray_shutdown__(self) -> None:
            self.actor.close()

    return _named(Shell, name)


def interface_of(handle: Any) -> bytes | None:
    """None for an actor that is not Skate's."""
    parameters = handle._ray_method_signatures.get("skate_interface")
    return parameters[0].default if parameters else None


def _named(shell: Any, name: str) -> Any:
    """Ray's logs and dashboard then show the user's names."""
    shell.__name__ = shell.__qualname__ = name
    return shell
