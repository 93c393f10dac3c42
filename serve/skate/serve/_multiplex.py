"""`@serve.multiplexed`: many models in few replicas, each of which keeps those that it used last."""

from __future__ import annotations

import asyncio
import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec

from skate.serve._loops import spawn
from skate.serve._parsing import parse
from skate.serve.context import RequestContext, get_request_id, this_request

on_change: Callable[[list[str]], object] | None = None
"""A replica sets this, to tell routers which models it has."""

_caches: weakref.WeakSet[_Cache] = weakref.WeakSet()


class _Options(msgspec.Struct):
    max_num_models_per_replica: int

    def __post_init__(self) -> None:
        if self.max_num_models_per_replica < 1 and self.max_num_models_per_replica != -1:
            raise ValueError("max_num_models_per_replica must be at least 1, or -1 for no limit.")


def multiplexed(function: Callable[..., Any] | None = None, /, max_num_models_per_replica: int = 3) -> Any:
    """Cache an async function or method that loads a model by its id, and have requests routed to where it is."""
    limit = max_num_models_per_replica
    parse(_Options, {"max_num_models_per_replica": limit}, "options of serve.multiplexed")
    if function is None:
        return functools.partial(multiplexed, max_num_models_per_replica=limit)
    if not inspect.iscoroutinefunction(function) or len(inspect.signature(function).parameters) not in (1, 2):
        raise TypeError(f"serve.multiplexed takes an `async def` function or method of a model id, not {function!r}.")
    loader = _Loader(function, limit)

    @functools.wraps(function)
    async def load(*args: Any, **kwargs: Any) -> Any:
        return await loader.get(*args, *kwargs.values())

    return load


class _Loader:
    def __init__(self, function: Callable[..., Any], limit: int) -> None:
        self._function, self._limit = function, limit
        self._caches: dict[tuple[int, ...], _Cache] = {}

    async def get(self, *args: Any) -> Any:
        *owner, model_id = args
        if not isinstance(model_id, str) or not model_id:
            raise ValueError(
                f"A model id must be a string that is not empty, not {model_id!r}. A request names its model in "
                "the header serve_multiplexed_model_id, or with handle.options(multiplexed_model_id=...)."
            )
        if (cache := self._caches.get(key := tuple(map(id, owner)))) is None:
            cache = self._caches[key] = _Cache(functools.partial(self._function, *owner), self._limit)
        return await cache.get(model_id)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_caches": {}}


class _Cache:
    """A load is a task of its own, so that it serves all who wait for it, whichever of them is cancelled."""

    def __init__(self, load: Callable[[str], Any], limit: int) -> None:
        self._load, self._limit = load, limit
        self.models: OrderedDict[str, asyncio.Task[tuple[Any, Exception | None]]] = OrderedDict()
        _caches.add(self)

    async def get(self, model_id: str) -> Any:
        models = self.models
        while model_id not in models and len(models) == self._limit:
            if stalest := next((other for other, task in models.items() if task.done()), None):
                del models[stalest]  # a request that is still using it keeps it until then
            else:
                await asyncio.wait(models.values(), return_when=asyncio.FIRST_COMPLETED)
        if model_id not in models:
            models[model_id] = spawn(self._fetch(model_id, get_request_id()))
            _announce()
        models.move_to_end(model_id)
        model, error = await asyncio.shield(models[model_id])
        if error is not None:
            raise error
        return model

    async def _fetch(self, model_id: str, request_id: str) -> tuple[Any, Exception | None]:
        this_request.set(RequestContext(request_id.encode(), model_id))
        try:
            return await self._load(model_id), None
        except BaseException as error:
            del self.models[model_id]
            _announce()
            return None, error if isinstance(error, Exception) else RuntimeError(f"The loader raised {error!r}.")


def _announce() -> None:
    if on_change is not None:
        on_change([model_id for cache in _caches for model_id in cache.models])
