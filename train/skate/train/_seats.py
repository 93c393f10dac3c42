"""Decides each worker's rank and GPUs, once it is known where the workers are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Whereabouts:
    node_id: str
    address: str
    pid: int
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Seat:
    whereabouts: Whereabouts
    world_rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    visible_gpus: tuple[str, ...]
    """All that the group holds on this node. NCCL needs each rank to see its neighbours'."""
    any_gpu_is_shared: bool

    @property
    def gpu_indices(self) -> list[int]:
        """This rank's own GPUs, as CUDA numbers the visible ones."""
        return [self.visible_gpus.index(gpu) for gpu in self.whereabouts.gpus]

    @property
    def is_on_one_node(self) -> bool:
        return self.local_world_size == self.world_size

    def variables(self) -> dict[str, str]:
        names = ("local_rank", "world_size", "local_world_size", "node_rank")
        variables = {name.upper(): str(getattr(self, name)) for name in names} | {"RANK": str(self.world_rank)}
        return variables | ({"CUDA_VISIBLE_DEVICES": ",".join(self.visible_gpus)} if self.visible_gpus else {})


def assign_seats(workers: Sequence[Whereabouts], home: str) -> list[Seat]:
    """A seat for each worker, in the order given. A node's ranks are consecutive, and the node `home` has the first."""
    node_ids = sorted(dict.fromkeys(worker.node_id for worker in workers), key=lambda node_id: node_id != home)
    held = [(worker.node_id, gpu) for worker in workers for gpu in worker.gpus]
    seats: dict[int, Seat] = {}
    for node_rank, node_id in enumerate(node_ids):
        local = [position for position, worker in enumerate(workers) if worker.node_id == node_id]
        local.sort(key=lambda position: [_in_order(gpu) for gpu in workers[position].gpus])
        visible = sorted({gpu for position in local for gpu in workers[position].gpus}, key=_in_order)
        for local_rank, position in enumerate(local):
            seats[position] = Seat(
                whereabouts=workers[position],
                world_rank=len(seats),
                world_size=len(workers),
                local_rank=local_rank,
                local_world_size=len(local),
                node_rank=node_rank,
                visible_gpus=tuple(visible),
                any_gpu_is_shared=len(set(held)) < len(held),
            )
    return [seats[position] for position in range(len(workers))]


def _in_order(gpu: str) -> tuple[int, str]:
    return len(gpu), gpu
