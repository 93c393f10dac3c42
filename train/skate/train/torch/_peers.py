"""What the ranks tell each other so that their loaders agree."""

from __future__ import annotations

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from skate.train._rank import RankSession, rank_session
from skate.train.torch._epochs import Place

_PIECE_BYTES = 2**22  # torch's store refuses values of more than 8 MiB
_POLL_S = 0.002
_LONG_PAST_EXCHANGES = 10_000
"""No rank is this far behind another, even if its GPU has a queue of them."""


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Agreement:
    """Gives every rank the count of the first to begin a pass at a place. Nobody waits for another to begin."""

    def __init__(self, loader: str) -> None:
        self._loader = loader
        self._keys: deque[tuple[int, str]] = deque()

    def key(self, place: Place) -> str:
        return f"skate/{self._loader}/at {tuple(place)}"

    def __call__(self, place: Place, count: int) -> int:
        if (session := rank_session()) is None:
            return count
        backend: Any = session.backend
        while self._keys and self._keys[0][0] < place.exchanges - _LONG_PAST_EXCHANGES:
            backend.store.delete_key(self._keys.popleft()[1])
        self._keys.append((place.exchanges, self.key(place)))
        return int(backend.store.compare_set(self.key(place), "", str(count)))


class Peers:
    """The other ranks' copies of one loader."""

    def __init__(self, session: RankSession) -> None:
        """Every rank must make one. Meeting through the driver gives an error that names a rank that does not."""
        session.meet("prepare_data_loader()", None)
        self.rank, self.size = session.seat.world_rank, session.seat.world_size
        self._backend: Any = session.backend
        session.state["loaders"] = session.state.get("loaders", 0) + 1
        self._name = f"loader {session.state['loaders']}"
        self.first_count = Agreement(self._name)
        self._uses: Counter[str] = Counter()

    def count_of_rank_zero(self, place: Place, count: int) -> int:
        """Like `first_count`, for a loader whose orders rank 0 draws."""
        if self.rank:
            self._wait_for(self.first_count.key(place))
        return self.first_count(place, count)

    def from_rank_zero(self, name: str, make: Callable[[], Any]) -> Any:
        """What `make` gives on rank 0, which does not wait, since it often looks at a loader alone."""
        self._uses[name] += 1
        store, key = self._backend.store, f"skate/{self._name}/{name}/{self._uses[name]}"
        if self.rank == 0:
            data = pickle.dumps(value := make())
            for start in range(0, len(data), _PIECE_BYTES):
                store.set(f"{key}/{start}", data[start : start + _PIECE_BYTES])
            store.set(key, str(len(data)))
            return value
        self._wait_for(key)
        pieces = [f"{key}/{start}" for start in range(0, int(store.get(key)), _PIECE_BYTES)]
        value = pickle.loads(b"".join(map(store.get, pieces)))
        if store.add(f"{key}/readers", 1) == self.size - 1:
            for each in (key, f"{key}/readers", *pieces):
                store.delete_key(each)
        return value

    def _wait_for(self, key: str) -> None:
        """The store's own wait would lock out the process group, which shares its socket."""
        timeout_s = self._backend.config.timeout_s
        deadline = time.monotonic() + timeout_s
        while not self._backend.store.check([key]):
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"Rank {self.rank} waited {timeout_s:g} s for rank 0 to begin a pass over their loader. "
                    "Prepare a loader that one rank reads alone with add_dist_sampler=False."
                )
            time.sleep(_POLL_S)
