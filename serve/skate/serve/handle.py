"""Calling a deployment from Python: from a driver, a task, an actor or another deployment."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Generator
from typing import Any, Generic, NoReturn, TypeVar

from skate import ObjectRef
from skate.exceptions import GetTimeoutError
from skate.serve._routing import client, values
from skate.serve._routing.calls import Call

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]

T = TypeVar("T")


class DeploymentHandle(Generic[T]):
    """Its other attributes are the deployment's methods. It can be pickled, and stays valid across updates."""

    def __init__(self, deployment_name: str, app_name: str) -> None:
        self.deployment_name, self.app_name = deployment_name, app_name
        self._method, self._model_id, self._is_stream = "__call__", "", False

    def options(
        self, *, method_name: str | None = None, multiplexed_model_id: str | None = None, stream: bool | None = None
    ) -> DeploymentHandle[T]:
        """Return a handle that calls in another way."""
        for name, value in (("method_name", method_name), ("multiplexed_model_id", multiplexed_model_id)):
            if not isinstance(value, str | None):
                raise TypeError(f"{name} must be a string, not {value!r}.")
            (value or "").encode()  # raises here, rather than spoil a batch of frames
        variant = copy.copy(self)
        variant._method = method_name or self._method
        variant._model_id = self._model_id if multiplexed_model_id is None else multiplexed_model_id
        variant._is_stream = self._is_stream if stream is None else bool(stream)
        return variant

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Send a request. Return a `DeploymentResponse`, or with `stream=True` a `DeploymentResponseGenerator`."""
        positional = list(args)
        inputs: dict[int | str, Call | ObjectRef[Any]] = {}
        holder: Any
        for holder, places in ((positional, range(len(args))), (kwargs, list(kwargs))):
            for place in places:
                if isinstance(value := holder[place], DeploymentResponse | ObjectRef):
                    inputs[place] = value._call if isinstance(value, DeploymentResponse) else value
                    holder[place] = None
        call = Call(client.current(), self._method, self._model_id, self._is_stream)
        call.start((self.app_name, self.deployment_name), values.pack((positional, kwargs)), inputs)
        return DeploymentResponseGenerator(call) if self._is_stream else DeploymentResponse(call)

    def __getattr__(self, name: str) -> DeploymentHandle[T]:
        if name.startswith("__") and name != "__call__":
            raise AttributeError(name)
        return self.options(method_name=name)

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r}, app={self.app_name!r})"


class _Response:
    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def request_id(self) -> str:
        return self._call.frame.request_id.decode()

    def cancel(self) -> None:
        """Stop the request, and those that it has made. Waiting for it then raises `RequestCancelledError`."""
        self._call.cancel()

    def _refuse_to_block(self, remedy: str) -> None:
        if self._call.needs_this_thread:
            raise RuntimeError(f"Waiting here would block the event loop that gets the reply. Use {remedy} instead.")

    async def _wait_async(self) -> None:
        try:
            await self._call.wait_async()
        except asyncio.CancelledError:
            self.cancel()
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot leave the process that made it. "
            "Use its result, or pass a DeploymentResponse to .remote() as an argument of its own."
        )


class DeploymentResponse(_Response, Generic[T]):
    """The result of a request, to come. Passed to another request, it is replaced by that result."""

    _values: tuple[T, ...] = ()

    def result(self, *, timeout_s: float | None = None) -> T:
        """Wait for the result. After `timeout_s` this raises `TimeoutError`, and the request goes on."""
        self._refuse_to_block("`await response`")
        if not self._call.wait(timeout_s):
            raise GetTimeoutError(f"The request {self.request_id} had no result after {timeout_s} s.")
        self._call.raise_error()
        self._values = self._values or (values.unpack(self._call.results[0]),)
        return self._values[0]

    def __await__(self) -> Generator[Any, None, T]:
        yield from self._wait_async().__await__()
        self._call.raise_error()
        self._values = self._values or ((yield from values.unpack_async(self._call.results[0]).__await__()),)
        return self._values[0]

    def __skate_get__(self, timeout: float | None) -> T:
        return self.result(timeout_s=timeout)


class DeploymentResponseGenerator(_Response, Generic[T]):
    """The items of a streaming request, for `for` or `async for`. Dropping it cancels the request."""

    def __iter__(self) -> DeploymentResponseGenerator[T]:
        return self

    def __aiter__(self) -> DeploymentResponseGenerator[T]:
        return self

    def __next__(self) -> T:
        self._refuse_to_block("`async for`")
        self._call.wait(None)
        item: T = values.unpack(self._take(StopIteration))
        return item

    async def __anext__(self) -> T:
        await self._wait_async()
        item: T = await values.unpack_async(self._take(StopAsyncIteration))
        return item

    def _take(self, end: type[Exception]) -> values.Packed:
        if self._call.results:
            return self._call.take()
        self._call.raise_error()
        raise end

    def __del__(self) -> None:
        self.cancel()
