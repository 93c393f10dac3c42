"""Data loaders that give a rank its share of the samples, on its device."""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy
import torch
from torch.utils import data

_COPIED_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
)


def share(loader: Any, rank: int, world_size: int) -> Any:
    """A loader like this one for one rank. Every rank's has the same length, so a few samples may come twice."""
    has_own_batches = loader.batch_sampler is not None and loader.batch_size is None
    inner = getattr(loader.batch_sampler, "sampler", None) if has_own_batches else loader.sampler
    if isinstance(loader.dataset, data.IterableDataset) or isinstance(inner, data.DistributedSampler):
        return loader
    options = {name: getattr(loader, name) for name in _COPIED_OPTIONS if hasattr(loader, name)}
    if has_own_batches:
        return data.DataLoader(loader.dataset, batch_sampler=_Share(loader.batch_sampler, rank, world_size), **options)
    kind, sampler = type(loader.sampler), loader.sampler
    is_shuffle = kind is data.RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)
    if is_shuffle or kind is data.SequentialSampler:
        sampler = data.DistributedSampler(loader.dataset, world_size, rank, shuffle=is_shuffle)
    else:
        sampler = _Share(sampler, rank, world_size)
    return data.DataLoader(loader.dataset, loader.batch_size, sampler=sampler, drop_last=loader.drop_last, **options)


class _Share:
    """Takes every n-th item of a user's own sampler, so that its weights, subset or batches still apply.

    The ranks must draw the same order. So the global random generators are seeded alike while it draws. It counts
    epochs until `set_epoch` is called, or a sampler that draws a subset would draw the same one for ever.
    """

    def __init__(self, sampler: Any, rank: int, world_size: int) -> None:
        self._sampler, self._rank, self._world_size = sampler, rank, world_size
        self._epoch, self._counts_epochs = 0, True

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._counts_epochs = epoch, False
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return -(-len(self._sampler) // self._world_size)

    def __iter__(self) -> Iterator[Any]:
        with _seeded(self._epoch):
            items = list(self._sampler)
        self._epoch += self._counts_epochs
        padded = len(items) + -len(items) % self._world_size
        yield from itertools.islice(itertools.cycle(items), self._rank, padded, self._world_size)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])


class OnDevice(data.DataLoader):  # type: ignore[misc]
    """Moves each batch's tensors to a device, and is otherwise the loader that it wraps."""

    def __init__(self, loader: Any, device: Any, non_blocking: bool) -> None:
        self.__dict__.update(vars(loader))
        self._loader, self._device, self._non_blocking = loader, device, non_blocking

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._move, self._loader)

    def _move(self, item: Any) -> Any:
        if torch.is_tensor(item):
            return item.to(self._device, non_blocking=self._non_blocking)
        if callable(getattr(item, "to", None)):
            return item.to(self._device)
        if isinstance(item, MutableMapping):
            moved = copy.copy(item)
            moved.update({key: self._move(value) for key, value in item.items()})
            return moved
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(self._move, item))
        return type(item)(map(self._move, item)) if isinstance(item, list | tuple) else item
