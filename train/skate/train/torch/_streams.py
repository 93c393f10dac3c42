"""Shares out an `IterableDataset` if it gives every rank the same items, which the ranks learn from its first few."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import data

from skate.train.torch._dealing import Dealer, digest
from skate.train.torch._epochs import Epochs, Randomness, choose_seed, mix
from skate.train.torch._peers import gather
from skate.train.torch._proxy import Proxy

_COMPARED_ITEMS = 64
_COMPARED_BATCHES = 8


class Stream:
    """The passes of one rank over such a loader. What was read for the comparison is part of the first pass."""

    def __init__(self, loader: Any, dealer: Dealer, epochs: Epochs) -> None:
        """Every rank must make one."""
        self._loader, self._dealer, self._epochs = loader, dealer, epochs
        seed, number = gather((choose_seed(loader.generator, 0), epochs.upcoming))[0]
        # Workers that persist have their own copy of all but shared memory.
        pass_seed = torch.zeros((), dtype=torch.int64)
        whole = _Reader(loader, replace(dealer, rank=0, world_size=1), pass_seed, shows_head=True)
        self._seed, self._first_number = seed, number
        batches = self._start(_load(loader, whole), number)
        heads = [next(batches) for _ in range(loader.num_workers or 1)]
        self.is_shared = _are_alike(gather([each for head in heads for each in head.digests]), loader.dataset)
        # A dataset with one of these can be read again, and the program has yet to call it.
        can_be_set = hasattr(loader.dataset, "set_epoch") or hasattr(loader.dataset, "load_state_dict")
        keeps_head = not can_be_set and any(head.digests for head in heads)
        self._begun = batches if keeps_head and not self.is_shared else None
        if self.is_shared:
            reader = _Reader(loader, dealer, pass_seed.share_memory_() if loader.persistent_workers else pass_seed)
            reader.begun = whole.begun if keeps_head else None
            self._shared = _load(loader, reader)

    def __len__(self) -> int:
        return self._dealer.count_batches(len(self._loader.dataset)) if self.is_shared else len(self._loader)

    def begin_pass(self) -> Iterator[Any] | None:
        """None if the loader is to be read as it is."""
        number, _ = self._epochs.begin()
        if not self.is_shared:
            begun, self._begun = self._begun, None
            return begun
        if number != self._first_number:
            self._shared.dataset.skate_reader.begun = None
        return self._start(self._shared, number)

    def _start(self, loader: Any, number: int) -> Iterator[Any]:
        loader.dataset.skate_reader.seed.fill_(seed := mix(self._seed, number))
        loader.generator.manual_seed(seed)  # which gives the workers theirs
        return iter(loader)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Head:
    digests: list[bytes]


class _Reader:
    """Reads a dataset with the same random numbers on every rank, so that one that shuffles does so alike."""

    def __init__(self, loader: Any, dealer: Dealer, seed: Any, shows_head: bool = False) -> None:
        self.dataset, self.seed = loader.dataset, seed
        self._dealer, self._is_batched, self._shows_head = dealer, loader.batch_size is not None, shows_head
        self.begun: Iterator[Any] | None = None
        """A pass whose head has been read in this process. The dataset may be unable to give that again."""

    def __iter__(self) -> Iterator[Any]:
        items, self.begun = self.begun or self._read(), None
        if self._shows_head:
            head = list(itertools.islice(items, _COMPARED_ITEMS if self._is_batched else _COMPARED_BATCHES))
            items = self.begun = itertools.chain(head, items)
            yield _Head(list(map(digest, head)))
        for batch in self._dealer.batches(items):
            yield batch if self._is_batched else batch[0]

    def _read(self) -> Iterator[Any]:
        worker = data.get_worker_info()
        randomness = Randomness(mix(int(self.seed), worker and worker.id))
        with randomness.in_use():
            items = iter(self.dataset)
        while True:
            with randomness.in_use():
                some = list(itertools.islice(items, self._dealer.batch_size))
            if not some:
                return
            yield from some


class _Dataset(Proxy, data.IterableDataset):  # type: ignore[misc]
    """Stands for the user's dataset, whose attributes a `worker_init_fn` may read and set."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.skate_reader)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Collate:
    function: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Any:
        return batch if isinstance(batch, _Head) else self.function(batch)


def _load(loader: Any, reader: _Reader) -> Any:
    """A loader with the same workers and options, for a dataset that makes its own batches."""
    options = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return data.DataLoader(
        _Dataset(reader.dataset, skate_reader=reader),
        batch_size=None,
        collate_fn=_Collate(loader.collate_fn),
        generator=torch.Generator(),
        persistent_workers=loader.persistent_workers,
        **{name: getattr(loader, name) for name in options},
    )


def _are_alike(heads: list[list[bytes]], dataset: Any) -> bool:
    first = heads[0]
    if all(head == first for head in heads):
        return len(set(first)) > 1  # one item over and over shows nothing
    for rank, head in enumerate(heads[1:], 1):
        has_no_repeats = len(set(first)) == len(first) and len(set(head)) == len(head)
        if has_no_repeats and len(set(first) & set(head)) > max(len(first) / 2, len(heads)):
            raise ValueError(
                f"{type(dataset).__name__} gives ranks 0 and {rank} much the same items in different orders, so they "
                "cannot be shared out. Shuffle with the global generator of torch, NumPy or Python, or with one that "
                "has the same seed on every rank. To let each rank read it all, pass add_dist_sampler=False."
            )
    return False
