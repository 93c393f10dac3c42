"""What the ranks tell each other so that their loaders agree."""

from __future__ import annotations

import pickle
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from skate.train._rank import RankSession

_PIECE_BYTES = 2**22  # torch's store refuses values of more than 8 MiB
_POLL_S = 0.002


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Peers:
    """The other ranks' copies of one loader."""

    def __init__(self, session: RankSession) -> None:
        """Every rank must make one. Meeting through the driver gives an error that names a rank that does not."""
        session.meet("prepare_data_loader()", None)
        self.rank, self.size = session.seat.world_rank, session.seat.world_size
        self._backend: Any = session.backend
        self._number = session.state["loaders"] = session.state.get("loaders", 0) + 1
        self._uses: Counter[str] = Counter()

    def from_rank_zero(self, name: str, make: Callable[[], Any]) -> Any:
        """What `make` gives on rank 0, which does not wait, since it often looks at a loader alone."""
        self._uses[name] += 1
        store, key = self._backend.store, f"skate/loader {self._number}/{name}/{self._uses[name]}"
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
