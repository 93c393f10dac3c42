"""Data loaders that give a rank its share of the samples, on its device."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils import data

from skate.train._rank import RankSession, rank_session
from skate.train.torch import _samplers
from skate.train.torch._activity import Activity
from skate.train.torch._dealing import Dealer
from skate.train.torch._epochs import Epochs, mix
from skate.train.torch._moving import to_device
from skate.train.torch._peers import Agreement, Peers
from skate.train.torch._proxy import Proxy
from skate.train.torch._streams import Stream


def prepare(loader: Any, divides: bool, device: Any, non_blocking: bool) -> Any:
    """A copy of the loader, with its class and options. `device` is None if batches stay where they are."""
    if divides and getattr(loader, "skate_undivided", None) is not None:
        loader = loader.skate_undivided
    prepared = copy.copy(loader)
    prepared.__class__ = _prepared_class(loader.__class__)
    prepared._iterator = None  # workers that persist belong to the original
    if device is not None:
        prepared.skate_move = functools.partial(to_device, device=device, non_blocking=non_blocking)
    if prepared.skate_epochs is None:
        prepared.skate_epochs, prepared.skate_undivided = Epochs(), None if divides else loader
        # Through `vars`, because a loader refuses another sampler.
        vars(prepared).update(_changes(loader, prepared.skate_epochs, divides))
        if not hasattr(prepared.sampler, "set_epoch"):
            vars(prepared).update(sampler=_TakesEpoch(prepared))
    return prepared


def _changes(loader: Any, epochs: Epochs, divides: bool) -> dict[str, Any]:
    session = rank_session()
    rank, world_size = (session.seat.world_rank, session.seat.world_size) if session else (0, 1)
    dealer = Dealer(rank, world_size, loader.batch_size or 1, loader.drop_last)
    group = session if divides and world_size > 1 else None
    if isinstance(loader.dataset, data.IterableDataset):
        # A loader divides a DataPipe by itself.
        if group is None or isinstance(loader.dataset, data.IterDataPipe):
            return {}
        epochs.agree = Peers(group).first_count
        return {"skate_stream": Stream(loader, dealer, epochs)}
    has_own_batches = loader.batch_sampler is not None and loader.batch_size is None
    sampler = loader.batch_sampler if has_own_batches else loader.sampler
    if _samplers.is_distributed(sampler):
        if session and world_size > 1:
            epochs.agree = Agreement(_name_alike(loader, session))
        return {"skate_before_pass": _EpochSetter(sampler, epochs)}
    if group and _samplers.is_shard(loader.dataset, group):
        return {}
    nature, peers = _samplers.known_nature(sampler), None
    if group and (nature is None or nature.is_random):
        if isinstance(sampler, Iterator) and type(sampler).__module__ == "builtins":  # the survey would use it up
            sampler = list(sampler)
        peers, nature = Peers(group), _samplers.survey(sampler, loader.dataset)
    if nature is None or not divides:
        return _with_sampler(loader, sampler, data.BatchSampler) if group else {}
    share = _samplers.Share(sampler, dealer, epochs, peers, nature)
    return {"skate_before_pass": share.settle_seed, **_with_sampler(loader, share, _samplers.Batches)}


def _name_alike(loader: Any, session: RankSession) -> str:
    """A name that the other ranks give their copies too, though one of them may have further loaders."""
    kind = f"loader of {_samplers.length_of(loader.dataset)} by {loader.batch_size}"
    session.state[kind] = session.state.get(kind, 0) + 1
    return f"{kind}, {session.state[kind]}"


def count_new_batches(loader: Any) -> int | None:
    """How many come before one that only repeats another rank's, if this rank may have such a one."""
    for share in (getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)):
        if isinstance(share, _samplers.Share) and share.dealer.batch_size == 1 and isinstance(share.original, Sized):
            return len(range(share.rank, len(share.original), share.num_replicas))
    return None


def _with_sampler(loader: Any, sampler: Any, batches: type) -> dict[str, Any]:
    if loader.batch_size is not None:
        return {"sampler": sampler, "batch_sampler": batches(sampler, loader.batch_size, loader.drop_last)}
    return {"sampler" if loader.batch_sampler is None else "batch_sampler": sampler}


class _Outer(data.DataLoader):  # type: ignore[misc]
    """Goes around the class of the user's loader. The names have a prefix so as not to hide any of its own."""

    skate_undivided: Any = None
    skate_epochs: Epochs | None = None
    skate_before_pass: Callable[[], Any] | None = None
    skate_move: Callable[[Any], Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.skate_before_pass:
            self.skate_before_pass()
        return _Pass(self, super().__iter__(), self.skate_epochs or Epochs())


class _Inner(data.DataLoader):  # type: ignore[misc]
    """Goes between the class of the user's loader and torch's."""

    skate_stream: Stream | None = None

    def __len__(self) -> int:
        return int(super().__len__()) if self.skate_stream is None else len(self.skate_stream)

    def __iter__(self) -> Iterator[Any]:
        batches = None if self.skate_stream is None else self.skate_stream.begin_pass()
        return super().__iter__() if batches is None else batches


class PreparedLoader(_Outer, _Inner):
    """A plain `DataLoader`, once it has been prepared."""


@functools.cache
def _prepared_class(kind: type) -> type:
    if issubclass(kind, _Outer):
        return kind
    return PreparedLoader if kind is data.DataLoader else type(kind.__name__, (_Outer, kind, _Inner), {})


class _Pass:
    def __init__(self, loader: Any, batches: Iterator[Any], epochs: Epochs) -> None:
        self._loader, self._batches, self._move = loader, batches, loader.skate_move
        self._epochs, self._began = epochs, Activity.of(rank_session())
        self._latest: Activity | None = None

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._latest is None or self._latest.steps == self._began.steps:
            self._latest = Activity.of(rank_session())
        batch = next(self._batches)
        return batch if self._move is None else self._move(batch)

    def __del__(self) -> None:
        if self._latest is not None:
            self._epochs.end(self._began, self._latest)


class _Counted(int):
    """An epoch that the program did not give."""


class _EpochSetter:
    """Calls `set_epoch` on a distributed sampler of the user's, until the program does."""

    def __init__(self, sampler: Any, epochs: Epochs) -> None:
        inner = getattr(sampler, "sampler", sampler)
        self._sampler: Any = sampler if hasattr(sampler, "set_epoch") else inner
        self._epochs = epochs
        if hasattr(self._sampler, "set_epoch") and getattr(self._sampler, "epoch", None) == 0:
            self._sampler.epoch = _Counted(0)

    def __call__(self) -> None:
        if isinstance(getattr(self._sampler, "epoch", None), _Counted):
            epoch, repeats = self._epochs.begin()
            # Among several ranks, an epoch that the others do not have would overlap their shares.
            self._sampler.set_epoch(_Counted(mix(epoch, repeats) if repeats and not self._epochs.agree else epoch))


class _TakesEpoch(Proxy):
    """A loader's sampler, with a `set_epoch` that reaches whatever decides the order."""

    def __init__(self, loader: Any) -> None:
        inner = [getattr(each, "sampler", None) for each in (loader.batch_sampler, loader.sampler)]
        deciders = (
            [loader.dataset] if isinstance(loader.dataset, data.IterableDataset) else [loader.batch_sampler, *inner]
        )
        taker = next((each for each in deciders if hasattr(each, "set_epoch")), None)
        super().__init__(loader.sampler, _epochs=loader.skate_epochs, _taker=taker)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.original)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.original)

    def set_epoch(self, epoch: int) -> None:
        self._epochs.set(epoch)
        if self._taker is not None:
            self._taker.set_epoch(epoch)
