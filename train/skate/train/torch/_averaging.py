"""A DDP communication hook that averages gradients in shared memory.

Each bucket is cut into one piece for each rank. A rank posts the pieces that belong to the others, and then adds up
its own piece for everyone. So the work of a rank does not grow with their number, and since each sum is made once,
all ranks read the very same bits.

The ranks meet twice a step, however many buckets there are: when all pieces are posted, and when all sums are made.
Nothing needs a second copy. Pieces are posted again only after the second meeting, when all have been read. Sums are
made again only after the next step's first meeting, which a rank reaches after DDP has copied the last ones out.
"""

from __future__ import annotations

import mmap
import struct
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from skate.train.torch._backend import TorchBackend
from skate.train.torch._mesh import Mesh
from skate.train.torch._peers import gather

_PRIVATE_NAMES = "_check_comm_hook", "_comm_hooks", "_get_ddp_logging_data"
"""With a torch whose DDP lacks one of these, the process group averages."""
_LINE_BYTES = 64
_NOTE = struct.Struct("qq?")
"""A rank's model, the bytes that it has posted, and whether they are real rather than the zeros of a joined rank."""


def applies_to(model: Any) -> bool:
    """Whether the DDP model has dense CPU gradients, which its reducer averages over all ranks with no other hook."""
    return (
        sys.platform == "linux"
        and all(hasattr(model, name) for name in _PRIVATE_NAMES)
        and hasattr(torch._C, "_current_graph_task_id")
        and model.process_group is dist.group.WORLD
        and dist.get_world_size() > 1
        and all(each.device.type == "cpu" and each.is_floating_point() for each in _trained(model))
        and not any(getattr(module, "sparse", False) is True for module in model.modules())
        and not any(getattr(model, name, None) for name in ("_delay_all_reduce_params", "_use_python_reducer"))
        and "comm_hook" not in model._get_ddp_logging_data()
    )


def attach(model: Any, backend: TorchBackend) -> None:
    """Every rank must call this. Without the memory, the model goes on averaging through its process group."""
    rank, world_size, parameters = dist.get_rank(), dist.get_world_size(), _trained(model)
    # At worst each parameter is a bucket, with each of its pieces rounded up to a cache line.
    area_bytes = sum(_piece_bytes(each.nbytes, world_size) * world_size for each in parameters)
    mesh = backend.mesh = backend.mesh or Mesh.connect(rank, gather, backend.config.timeout_s)
    if mesh is not None and (memory := mesh.allocate(area_bytes * world_size)) is not None:
        model.register_comm_hook(Averager(mesh, memory, model, backend), _hook)


def averager_of(model: Any) -> Averager | None:
    return next((state for _, state in getattr(model, "_comm_hooks", ()) if isinstance(state, Averager)), None)


def _hook(averager, bucket):  # type: ignore[no-untyped-def]  # DDP refuses annotations that are strings
    if averager.successor is not None:
        hook, state = averager.successor
        return hook(state, bucket)
    return averager.post(bucket)


def _trained(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _piece_bytes(bucket_bytes: int, world_size: int) -> int:
    return -(-bucket_bytes // (world_size * _LINE_BYTES)) * _LINE_BYTES


@dataclass(frozen=True)
class _Slots:
    """One bucket's part of the shared memory, as this rank uses it."""

    size_bytes: int
    outgoing: list[tuple[slice, Any]]
    """For each peer, its piece of the bucket and where to post it."""
    own: slice
    incoming: list[Any]
    """What the peers have posted for this rank."""
    own_sum: Any
    whole_sum: Any


class Averager:
    def __init__(self, mesh: Mesh, memory: mmap.mmap, model: Any, backend: TorchBackend) -> None:
        self._mesh, self._model, self._backend = mesh, weakref.ref(model), backend
        self._number = mesh.allocations
        self._memory = memory
        """An area for each rank. The first has the sums, and the `n`th what is posted for the rank `n` places back."""
        self._layouts: dict[tuple[int, int, Any], _Slots] = {}
        self._posted: list[tuple[Any, _Slots, Any]] = []
        self._posted_bytes = 0
        self.successor: tuple[Callable[..., Any], object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a DDP model has no hook, though it copies the list of them."""
        return tuple, ()

    def post(self, bucket: Any) -> Any:
        model: Any = self._model()
        gradients, future = bucket.buffer().detach(), torch.futures.Future()
        slots = self._slots(self._posted_bytes, gradients)
        for piece, slot in slots.outgoing:
            torch.mul(gradients[piece], 1 / self._mesh.size, out=slot)  # before the sum, which could overflow
        self._posted.append((gradients, slots, future))
        self._posted_bytes += slots.size_bytes
        # With these options, DDP does not always say which bucket is the last.
        one_by_one = model.static_graph or getattr(model, "skip_all_reduce_unused_params", False)
        if one_by_one or bucket.is_last():
            self._average(copy_back=one_by_one)
        return future

    def _average(self, copy_back: bool) -> None:
        posted, posted_bytes, world_size = self._posted, self._posted_bytes, self._mesh.size
        self._posted, self._posted_bytes = [], 0
        self._backend.averagings += 1
        note = _NOTE.pack(self._number, posted_bytes, torch._C._current_graph_task_id() != -1)
        models, sizes, are_real = zip(*map(_NOTE.unpack, [note, *self._mesh.exchange(note)]), strict=True)
        if len(set(models)) > 1 or len(set(sizes)) > 1:
            raise RuntimeError(
                "The ranks are out of step: they are averaging the gradients of different models or parameters. "
                "Every rank must call backward() for the same models in the same order."
            )
        model: Any = self._model()
        leaves_out_joined = 0 < sum(are_real) < world_size and not model._divide_by_initial_world_size
        for gradients, slots, _ in posted:
            torch.add(slots.incoming[0], gradients[slots.own], alpha=1 / world_size, out=slots.own_sum)
            for piece in slots.incoming[1:]:
                slots.own_sum.add_(piece)
            if leaves_out_joined:
                slots.own_sum.mul_(world_size / sum(are_real))
        self._mesh.exchange(b".")
        for gradients, slots, future in posted:
            future.set_result(gradients.copy_(slots.whole_sum) if copy_back else slots.whole_sum)

    def _slots(self, start: int, gradients: Any) -> _Slots:
        key = start, len(gradients), gradients.dtype
        if key not in self._layouts:
            self._layouts[key] = self._lay_out(start, gradients)
        return self._layouts[key]

    def _lay_out(self, start: int, gradients: Any) -> _Slots:
        rank, world_size = self._mesh.rank, self._mesh.size
        piece_bytes = _piece_bytes(gradients.nbytes, world_size)
        length, size_bytes = piece_bytes // gradients.itemsize, piece_bytes * world_size
        pieces = [slice(owner * length, (owner + 1) * length) for owner in range(world_size)]
        # Each needs a storage of its own, since DDP reads a hook's result from the start of its storage.
        offsets = range(start, len(self._memory), len(self._memory) // world_size)
        areas = [
            torch.frombuffer(self._memory, dtype=gradients.dtype, count=len(gradients), offset=at) for at in offsets
        ]
        outgoing = [(pieces[peer], areas[(rank - peer) % world_size][pieces[peer]]) for peer in range(world_size)]
        del outgoing[rank]
        own = pieces[rank]
        return _Slots(size_bytes, outgoing, own, [area[own] for area in areas[1:]], areas[0][own], areas[0])
