"""What a training function calls to adapt its model and data. Outside a trainer, it is the only rank."""

from __future__ import annotations

import os
import random
from collections.abc import Mapping
from typing import Any

from skate._common.checks import check_choice, check_type
from skate._common.packages import require
from skate.train._rank import rank_session
from skate.train._session import get_context


def get_devices() -> list[Any]:
    """This rank's GPUs, or the CPU if it has none."""
    torch, session = require("torch", "train"), rank_session()
    if session is not None:
        indices = session.seat.gpu_indices
    else:
        indices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    return [torch.device("cuda", index) for index in indices] or [torch.device("cpu")]


def get_device() -> Any:
    return get_devices()[0]


def prepare_model(
    model: Any,
    move_to_device: Any = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Move the model to this rank's device and, when there are several ranks, wrap it so that they train it together.

    Call what this returns, and not the module inside it. `move_to_device` may also be a device. `parallel_strategy` is
    "ddp" or "fsdp", whose constructor gets `parallel_strategy_kwargs`. None wraps nothing, and says that the ranks may
    have different weights in this model, which is otherwise an error.
    """
    torch = require("torch", "train")
    check_type("model", model, torch.nn.Module, "a torch.nn.Module")
    check_type("move_to_device", move_to_device, (bool, torch.device), "True, False or a torch.device")
    check_choice("parallel_strategy", parallel_strategy, ("ddp", "fsdp", None))
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if move_to_device:
        model = model.to(device)
    if get_context().world_size == 1:
        return model
    from skate.train.torch import _parallel, _weights

    if parallel_strategy is None:
        _weights.leave_apart(model)
        return model
    wrap = _parallel.replicate if parallel_strategy == "ddp" else _parallel.shard
    return wrap(model, device, dict(parallel_strategy_kwargs or {}))


def prepare_data_loader(
    data_loader: Any, add_dist_sampler: bool = True, move_to_device: bool = True, auto_transfer: bool = True
) -> Any:
    """Give this rank its share of the samples, in batches of the loader's size, on its device.

    Every rank must call this, unless `add_dist_sampler` is False, which leaves the samples undivided. A loader that
    shuffles gets a new order for each pass, which follows its generator or `torch.manual_seed`, and which
    `loader.sampler.set_epoch(n)` chooses. `auto_transfer` lets copies to a GPU overlap with other work.
    """
    check_type("data_loader", data_loader, require("torch", "train").utils.data.DataLoader, "a torch DataLoader")
    from skate.train.torch import _loaders

    device = get_device()
    moves = move_to_device and device.type != "cpu"
    return _loaders.prepare(data_loader, add_dist_sampler, device if moves else None, non_blocking=auto_transfer)


def enable_reproducibility(seed: int = 0) -> None:
    """Seed Python, NumPy and torch, and make torch use deterministic algorithms."""
    torch = require("torch", "train")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    random.seed(seed)
    require("numpy", "train").random.seed(seed)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def prepare_optimizer(optimizer: Any) -> Any:
    """Older programs call this. An optimizer needs no preparing."""
    return optimizer


def backward(tensor: Any) -> None:
    """Older programs call this in place of `tensor.backward()`."""
    tensor.backward()
