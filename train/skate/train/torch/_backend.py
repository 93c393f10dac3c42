"""Joins a group's ranks in a `torch.distributed` process group. Only the ranks import torch."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import os
import re
import socket
import struct
import sys
from collections.abc import Collection, Sequence
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any

from skate._common.packages import require
from skate.train._backend import UnusableSetup
from skate.train._fusion import HAS_FUSED
from skate.train._lockstep import Progress
from skate.train._rank import rank_session
from skate.train._seats import Seat
from skate.train.torch._config import TorchConfig
from skate.train.torch._drift import DriftCheck, Samples
from skate.train.torch._mesh import Mesh

if TYPE_CHECKING:
    from skate.train.torch._weights import WeightWatch

LOOPBACK = "127.0.0.1"

_SIOCGIFADDR = 0x8915
_WAITING_CODE = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/", os.path.dirname(__file__))
_BROKEN_LINK = re.compile(
    r"gloo/|NCCL|Connection (closed|reset)|Broken pipe|Socket Timeout|Timed out waiting|Failed to recv|lost its link"
)


class TorchBackend:
    package = "torch"

    def __init__(self, config: TorchConfig) -> None:
        self.config = config
        self.spins = False
        self.steps = self.averagings = 0
        self.mesh: Mesh | None = None
        self.store: Any = None
        self.seed_at_start: int | None = None
        """torch's, by which to tell whether the program has given one."""
        self._drift = DriftCheck()
        self._weights: WeightWatch | None = None
        self._listener: socket.socket | None = None
        self._group: Any = None

    def load(self) -> None:
        """Collecting garbage would take a third of the import's time, and later collections would visit it all."""
        if "torch._dynamo" in sys.modules:
            return
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            require("torch", "train")
            with contextlib.suppress(ModuleNotFoundError):  # this only saves optimizers and DDP from importing it later
                importlib.import_module("torch._dynamo")
            gc.freeze()
        except ModuleNotFoundError as error:
            raise UnusableSetup(str(error)) from None
        finally:
            if was_collecting:
                gc.enable()

    def open_rendezvous(self, seat: Seat) -> tuple[str, int]:
        # Left to bind its own socket, torch's store would listen on every interface.
        self._listener = socket.create_server((_address(seat), 0), backlog=socket.SOMAXCONN)
        return _address(seat), self._listener.getsockname()[1]

    def join(self, seat: Seat, rendezvous: tuple[str, int]) -> None:
        host, port = rendezvous
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        os.environ.update(accelerate_variables(seat))
        _choose_interface(seat)
        torch = require("torch", "train")
        name = self._choose_backend(torch, seat)
        if seat.gpu_indices and torch.cuda.is_available():
            torch.cuda.set_device(seat.gpu_indices[0])
        timeout = timedelta(seconds=self.config.timeout_s)
        serving = {} if self._listener is None else {"is_master": True, "master_listen_fd": self._listener.detach()}
        use_libuv = torch.__version__ >= (2, 13)  # in some older versions, it cannot take a socket
        self.store = torch.distributed.TCPStore(
            host, port, seat.world_size, timeout=timeout, use_libuv=use_libuv, **serving
        )
        torch.distributed.init_process_group(
            name, store=self.store, rank=seat.world_rank, world_size=seat.world_size, timeout=timeout
        )
        self.spins = name == "nccl"
        self._group = torch.distributed.group
        self.seed_at_start = torch.initial_seed()
        if seat.world_size > 1:
            from skate.train.torch._weights import WeightWatch

            self._weights = WeightWatch()

    def leave(self) -> None:
        self.store = None
        if self._group is not None and self._group.WORLD is not None:
            require("torch", "train").distributed.destroy_process_group()

    def _choose_backend(self, torch: Any, seat: Seat) -> str:
        name = self.config.backend
        if name is None and seat.gpu_indices and not torch.cuda.is_available():
            raise UnusableSetup(
                f"use_gpu is set, but torch {torch.__version__} on {seat.whereabouts.address} finds no GPU. "
                "Install a build of torch for CUDA, or train on CPUs."
            )
        if name == "nccl" and (seat.any_gpu_is_shared or not seat.gpu_indices):
            raise UnusableSetup('NCCL needs a GPU for each rank alone. Use whole GPUs, or TorchConfig(backend="gloo").')
        name = name or ("nccl" if seat.gpu_indices and not seat.any_gpu_is_shared else "gloo")
        if ":" not in name and not torch.distributed.is_backend_available(name):
            raise UnusableSetup(f'torch {torch.__version__} has no backend {name!r}. Try TorchConfig(backend="gloo").')
        return name

    def progress(self) -> Progress:
        collectives = 0
        if self._group is not None and (world := self._group.WORLD) is not None:
            with contextlib.suppress(RuntimeError, AttributeError):  # few backends count them, and in private
                collectives = world._get_sequence_number_for_group()
        return Progress(self.steps, self.averagings, collectives)

    def sample_weights(self) -> Samples:
        session = rank_session()
        has_fused = session is not None and HAS_FUSED in session.state
        return None if self._weights is None or has_fused else self._weights.sample()

    def find_drift(self, samples: Sequence[Any], files: Sequence[Collection[str] | None] | None) -> str | None:
        return self._drift.find(samples, files)

    def is_in_collective(self, frame: FrameType) -> bool:
        return self._group is not None and any(part in frame.f_code.co_filename for part in _WAITING_CODE)

    def is_peer_failure(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError | ConnectionError) and _BROKEN_LINK.search(str(error)) is not None


def accelerate_variables(seat: Seat) -> dict[str, str]:
    """What Accelerate, and so Transformers, must be told to use the group and the rank's own device."""
    if not seat.gpu_indices:
        # Without this it takes each CPU rank for a whole program, and averages nothing.
        return {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu"} if seat.world_size > 1 else {}
    variables = {"ACCELERATE_TORCH_DEVICE": f"cuda:{seat.gpu_indices[0]}"}
    # Without this it gives DDP the local rank for a device, which is another's if ranks have fractions or several.
    return variables | ({} if seat.gpu_indices[0] == seat.local_rank else {"ACCELERATE_BYPASS_DEVICE_MAP": "true"})


def _address(seat: Seat) -> str:
    return LOOPBACK if seat.is_on_one_node else seat.whereabouts.address


def _choose_interface(seat: Seat) -> None:
    """Gloo goes by the host's name, which may lead to a public address on one node, and to loopback on several."""
    if seat.is_on_one_node:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    elif name := _interface_with(socket.gethostbyname(seat.whereabouts.address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def _interface_with(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
