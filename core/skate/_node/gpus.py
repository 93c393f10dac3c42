"""Finds the NVIDIA GPUs that a node may hand out."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple


class Device(NamedTuple):
    """A whole GPU, or one MIG instance of a GPU."""

    id: str
    """What `CUDA_VISIBLE_DEVICES` calls it."""
    uuid: str
    name: str
    gpu: int
    """The index of the whole GPU."""


def find_gpus(declared: int | None) -> tuple[list[str], str | None]:
    """The ids that CUDA knows the node's GPUs by, and their model if they are all of one."""
    if declared == 0:
        return [], None
    devices = list_devices()
    if (outer := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        ids = [device.id for device in devices]
        if declared is not None and declared > len(ids):
            ids = [str(index) for index in range(declared)]
    else:
        # CUDA too reads as far as the first entry that names no device.
        ids = list(itertools.takewhile(_is_id, map(str.strip, outer.split(","))))
        if declared is None:
            ids = list(itertools.takewhile(lambda id: _named(devices, id), ids))
        elif declared > len(ids):
            raise ValueError(
                f"num_gpus={declared}, but CUDA_VISIBLE_DEVICES={outer!r} allows {len(ids)}. "
                "Lower num_gpus, or unset the variable."
            )
    ids = ids[:declared]
    models = {gpu_model(device.name) for id in ids for device in _named(devices, id)}
    return ids, models.pop() if len(models) == 1 else None


def _is_id(entry: str) -> bool:
    return entry not in ("", "NoDevFiles") and not entry.startswith("-")


def _named(devices: list[Device], id: str) -> list[Device]:
    """An id is an index, the start of a UUID, or an older driver's `MIG-GPU-.../1/0`."""
    if id.startswith("MIG-GPU-"):
        return [device for device in devices if device.id.startswith("MIG-")]
    return [device for device in devices if id == str(device.gpu) or device.uuid.startswith(id)]


def gpu_model(name: str) -> str:
    """The accelerator type: "A100" for an "NVIDIA A100-SXM4-40GB", and "RTX-A6000" for an "NVIDIA RTX A6000"."""
    words = name.split()
    if words[0] in ("NVIDIA", "Tesla", "Quadro", "GRID"):
        del words[0]
    for position, word in enumerate(words):
        if word != word.upper():  # a consumer card's whole name counts, as in "GeForce RTX 4070 Ti"
            break
        if any(map(str.isdigit, word)):
            return "-".join([*words[:position], word.partition("-")[0]])
    return "-".join(words)


def list_devices() -> list[Device]:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return [device for index in range(pynvml.nvmlDeviceGetCount()) for device in _devices_of(pynvml, index)]
        finally:
            pynvml.nvmlShutdown()
    return []


def _devices_of(nvml: Any, index: int) -> Iterator[Device]:
    gpu, is_divided = nvml.nvmlDeviceGetHandleByIndex(index), False
    name = nvml.nvmlDeviceGetName(gpu)
    with contextlib.suppress(nvml.NVMLError):  # most models have no MIG
        is_divided = nvml.nvmlDeviceGetMigMode(gpu)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    if not is_divided:
        yield Device(str(index), nvml.nvmlDeviceGetUUID(gpu), name, index)
        return
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with contextlib.suppress(nvml.NVMLError):  # the slot is empty
            uuid = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot))
            yield Device(uuid, uuid, name, index)
