"""Deals out items that every rank has, and tells whether they have the same."""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Dealer:
    """Gives a rank every n-th item, in as many batches as each other rank."""

    rank: int
    world_size: int
    batch_size: int = 1
    drop_last: bool = False

    def batches(self, items: Iterable[Any], pads: Callable[[], bool] = lambda: False) -> Iterator[list[Any]]:
        """If `pads` says so near the end, the first items come again until the last batches are of one size.

        Otherwise that happens only if a rank would lack a batch.
        """
        items, ranks, size = iter(items), self.world_size, self.batch_size * self.world_size
        step = list(itertools.islice(items, size))
        first = step[:ranks]
        while step:
            following = list(itertools.islice(items, size))
            is_padded = len(following) < size and self._pads(pads())
            # Each saves an item for the last step if one would have none, or only one, which batch norm refuses.
            is_scarce = 0 < len(following) < ranks or (ranks < len(following) < 2 * ranks and self.batch_size > 2)
            if is_scarce and not is_padded:
                step, following = step[:-ranks], step[-ranks:] + following
            if is_padded or len(step) < ranks:
                step += itertools.islice(itertools.cycle(first), -len(step) % ranks)
            if len(step) == size or not self.drop_last:
                yield step[self.rank :: ranks]
            step = following

    def count_items(self, total: int, pads: bool) -> int:
        """Those of an incomplete batch count, even if it is dropped."""
        is_even = self._pads(pads) or total < self.world_size
        return len(range(0 if is_even else self.rank, total, self.world_size))

    def count_batches(self, total: int) -> int:
        whole, rest = divmod(self.count_items(total, pads=True), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def _pads(self, pads: bool) -> bool:
        return pads or self.drop_last or self.batch_size == 1


def digest(value: Any) -> bytes:
    """The same in every process for equal values. One that cannot be pickled equals nothing."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.fast = True  # or it would matter which equal parts are one object
    try:
        pickler.dump(value)
    except Exception:
        return os.urandom(16)
    return hashlib.sha256(file.getvalue()).digest()[:16]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's own pickle has its address, and a class from the user's script has none."""
        if torch.is_tensor(value):
            flat = value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format).view(-1)
            return tuple, ([tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()],)
        if type(value).__module__ != "builtins" and hasattr(value, "__reduce_ex__") and not isinstance(value, type):
            parts = value.__reduce_ex__(4)
            if isinstance(parts, tuple):
                return tuple, ([list(part) if isinstance(part, Iterator) else part for part in parts[1:]],)
        if isinstance(value, type) and value.__module__ != "builtins":
            return str, (value.__qualname__,)
        return NotImplemented
