"""Gives a rank its share of what a sampler draws, in a new order each epoch if the sampler is a random one."""

from __future__ import annotations

import copy
import heapq
import itertools
import random
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from skate.train._rank import RankSession, rank_session
from skate.train.torch._activity import Activity
from skate.train.torch._dealing import Dealer, digest
from skate.train.torch._epochs import Epochs, Place, Randomness, choose_seed, mix
from skate.train.torch._peers import Peers, gather
from skate.train.torch._proxy import Proxy

_RANDOM = data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler
_COMPARED_INDICES = 1000
_ENDLESS = 10**7


class Share(Proxy, data.DistributedSampler):  # type: ignore[misc]
    """Every n-th item of a sampler, so that its weights, subset or batches still apply.

    It is a `DistributedSampler` only so that Lightning, and a second `prepare_data_loader`, do not divide it again.
    """

    _seed: int | None
    _sent: tuple[int, list[Any]] | None
    """The last order that came from rank 0, and the number of its pass."""

    def __init__(self, sampler: Any, dealer: Dealer, epochs: Epochs, peers: Peers | None, nature: Nature) -> None:
        super().__init__(sampler, rank=dealer.rank, num_replicas=dealer.world_size, shuffle=nature.is_random)
        self.__dict__.update(dealer=dealer, _epochs=epochs, _peers=peers, _nature=nature, _seed=None, _sent=None)
        if peers is not None and (nature.is_random or not nature.is_repeatable):
            epochs.agree = peers.first_count if nature.is_repeatable else self._follow_rank_zero

    @property
    def epoch(self) -> int:
        return int(self._epochs.upcoming)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Later epochs go on from there."""
        self._epochs.set(epoch)
        if hasattr(self.original, "set_epoch"):
            self.original.set_epoch(epoch)

    def __len__(self) -> int:
        return int(self.dealer.count_items(len(self.original), self._pads()))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Any]]:
        (epoch, repeats), session = self._epochs.begin(), rank_session()
        began, pads = Activity.of(session), self._pads()

        def is_training() -> bool:
            return pads or all(then != now for then, now in zip(began, Activity.of(session), strict=True))

        # Another draw would overlap the other ranks' shares, which does no harm if samples may come twice anyway.
        may_redraw = self.dealer.world_size == 1 or getattr(_innermost(self.original), "replacement", False) is True
        batches = self.dealer.batches(self._draw(epoch, repeats if may_redraw else 0), is_training)
        if self.shuffle and repeats and not may_redraw:
            batches = self._reorder(list(batches), random.Random(mix(self.settle_seed(), epoch, repeats)))
        yield from batches

    def _reorder(self, batches: list[list[Any]], generator: random.Random) -> Iterator[list[Any]]:
        """The same share in another order. A sampler of the user's may have chosen which samples go together."""
        if known_nature(self.original):
            items = list(itertools.chain.from_iterable(batches))
            generator.shuffle(items)
            return ([items.pop() for _ in batch] for batch in batches)
        full = [batch for batch in batches if len(batch) == self.dealer.batch_size]
        return iter(generator.sample(full, len(full)) + batches[len(full) :])

    def _follow_rank_zero(self, place: Place, epoch: int) -> int:
        assert self._peers is not None
        return epoch if self._epochs.is_in_background else self._peers.count_of_rank_zero(place, epoch)

    def settle_seed(self) -> int:
        """This waits for the first pass, since a program may make its loaders before it gives a seed."""
        if self._seed is None:
            self._seed = 0
            if self.shuffle:
                own = choose_seed(getattr(_innermost(self.original), "generator", None), length_of(self.original))
                self._seed = self._peers.from_rank_zero("seed", lambda: own) if self._peers else own
        return self._seed

    def _pads(self) -> bool:
        """A repeat does training no harm, and some losses need batches of one size. It would falsify a metric.

        This is what can be told before a pass. One that does not shuffle shows that it is training by its steps.
        """
        return bool(self.shuffle and torch.is_grad_enabled())

    def _draw(self, number: int, repeats: int) -> Iterable[Any]:
        seed = mix(self.settle_seed(), number, repeats)
        if self._peers is None or self._nature.is_repeatable:
            return _draw(self.original, seed)
        if self._sent is None or self._sent[0] != number:
            self._sent = number, self._peers.from_rank_zero(str(number), lambda: list(_draw(self.original, seed)))
        return self._sent[1]


class Batches(data.BatchSampler):  # type: ignore[misc]
    """The batches of a `Share`, the last two of which may be short."""

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sampler.batches()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return int(self.sampler.dealer.count_batches(len(self.sampler.original)))


@dataclass(frozen=True)
class Nature:
    is_random: bool
    is_repeatable: bool = True
    """Whether a seed makes every rank draw the same. If not, rank 0 draws for all."""


def is_distributed(sampler: Any) -> bool:
    """Whether it says that it gives one rank's share."""
    return any(
        isinstance(each, data.DistributedSampler)
        or (hasattr(each, "rank") and (hasattr(each, "num_replicas") or hasattr(each, "world_size")))
        for each in (sampler, getattr(sampler, "sampler", None))
    )


def is_shard(dataset: Any, session: RankSession) -> bool:
    """Whether the trainer has divided it already. Every rank calls this."""
    parts = [dataset, *dataset.tensors] if isinstance(dataset, data.TensorDataset) else [dataset]
    shard = next((part for part in parts for each in session._shards.values() if part is each), None)
    # A dataset that the trainer was told not to split is the same on all ranks.
    return shard is not None and len(set(gather(digest(shard[:_COMPARED_INDICES])))) > 1


def known_nature(sampler: Any) -> Nature | None:
    """That of one of torch's own samplers."""
    kind = type(_innermost(sampler))
    return Nature(is_random=kind in _RANDOM) if kind in (*_RANDOM, data.SequentialSampler) else None


def survey(sampler: Any, dataset: Any) -> Nature | None:
    """Every rank calls this. Give None if each has samples of its own already."""
    length, known = length_of(dataset), known_nature(sampler)
    if known and type(_innermost(sampler)) is not data.SubsetRandomSampler:
        return known if len(set(gather(length))) == 1 else None
    lengths, trials = zip(*gather((length, _try_out(sampler))), strict=True)
    if len(set(lengths)) > 1 or _are_shards(trials, length):
        return None
    is_repeatable = len({each for trial in trials for each in trial.digests[:2]}) == 1
    return Nature(any(len(set(trial.digests)) > 1 for trial in trials), is_repeatable)


@dataclass(frozen=True)
class _Trial:
    digests: list[bytes]
    """Of two draws with one seed, and one with another."""
    some_indices: set[str]
    count: int
    keeps_its_indices: bool


def _try_out(sampler: Any) -> _Trial:
    # Copies, so that a sampler that counts its epochs does not count these.
    draws = [list(_draw(copy.copy(sampler), seed)) for seed in (0, 0, 1)]
    first, second = (
        {str(index) for item in draw for index in (item if isinstance(item, list) else [item])} for draw in draws[:2]
    )
    return _Trial(list(map(digest, draws)), set(heapq.nsmallest(_COMPARED_INDICES, first)), len(first), first == second)


def _are_shards(trials: tuple[_Trial, ...], length: int) -> bool:
    """Shards may have a few samples in common, as padding. Small random draws may have none by chance."""
    first = trials[0].some_indices
    common = max(len(first & other.some_indices) for other in trials[1:])
    is_no_chance = all(trial.keeps_its_indices for trial in trials) or sum(t.count for t in trials) >= 0.9 * length
    return common < min(len(trials), len(first) / 4) and is_no_chance


def _draw(sampler: Any, seed: int) -> Iterable[Any]:
    """torch's own samplers are not drawn ahead, since one with replacement may be all but endless."""
    if known_nature(sampler):
        return _with_generator(sampler, torch.Generator().manual_seed(seed))
    limit = None if isinstance(sampler, Sized) else _ENDLESS
    with Randomness(seed).in_use():
        items = list(itertools.islice(sampler, limit))
    if len(items) == limit:
        raise ValueError(
            f"The sampler {type(sampler).__name__} has no length and does not seem to end, so it cannot be divided "
            "among the ranks. Give it an end, or give each rank its own samples and pass add_dist_sampler=False."
        )
    return items


def _with_generator(sampler: Any, generator: Any) -> Iterable[Any]:
    sampler = copy.copy(sampler)
    if type(sampler) is data.BatchSampler:
        sampler.sampler = _with_generator(sampler.sampler, generator)
    else:
        sampler.generator = generator
    return sampler  # type: ignore[no-any-return]


def _innermost(sampler: Any) -> Any:
    return _innermost(sampler.sampler) if type(sampler) is data.BatchSampler else sampler


def length_of(items: Any) -> int:
    try:
        return len(items)
    except TypeError:  # a batch sampler has the method even if its sampler has not
        return 0
