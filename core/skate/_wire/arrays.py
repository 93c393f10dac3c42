"""Reducers for arrays whose own pickling would copy them needlessly, or carry more than their content."""

from __future__ import annotations

import ctypes
import io
import pickle
from typing import Any

from skate._wire.limits import INLINE_BYTES


def reduce_ndarray(array: Any) -> Any:
    """NumPy hands over a buffer only for contiguous arrays, and not for dates. Its read-only flag is dropped."""
    if array.dtype.hasobject or array.nbytes == 0:
        return NotImplemented
    order = "F" if array.flags.f_contiguous else "C"
    raw = array.ravel(order).view("u1")
    return _rebuild_ndarray, (_writable(raw.ctypes.data, raw.nbytes, raw), array.dtype, array.shape, order)


def _rebuild_ndarray(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, buffer, order=order)


def reduce_tensor(tensor: Any) -> Any:
    """Torch copies a tensor's whole storage into the pickle, even for a slice of it."""
    import torch

    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not is_plain or vars(tensor) or tensor.numel() == 0:
        return NotImplemented
    # Dimensions go in the order that memory has them, so transposed and channels-last tensors stay as they are.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
    buffer = _writable(dense.data_ptr(), dense.nbytes, dense)
    return _rebuild_tensor, (buffer, dense.dtype, tuple(dense.shape), order, tensor.requires_grad)


def _rebuild_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...], order: list[int], requires_grad: bool) -> Any:
    import torch

    # Torch has no read-only tensors, so writing to one would change the stored value.
    flat = torch.frombuffer(bytearray(buffer) if memoryview(buffer).readonly else buffer, dtype=dtype)
    if flat.nbytes < INLINE_BYTES:
        flat = flat.clone()  # a tensor that owns its storage can be resized
    restored = flat.view(shape).permute([order.index(dim) for dim in range(len(order))])
    return restored.detach().requires_grad_(requires_grad)


def reduce_storage(storage: Any) -> Any:
    """Torch's own pickle of a GPU's memory loads only where there is a GPU of that number."""
    if getattr(storage, "_untyped_storage", storage).device.type != "cuda":
        return NotImplemented
    return _rebuild_storage, storage.__reduce__()[1]


def _rebuild_storage(saved: bytes) -> Any:
    import torch

    def place(storage: Any, location: str) -> Any:
        if not torch.cuda.is_available():
            return storage
        index = torch.device(location).index
        return storage.cuda(index if index < torch.cuda.device_count() else torch.cuda.current_device())

    return torch.load(io.BytesIO(saved), map_location=place, weights_only=False)


def reduce_table(table: Any) -> Any:
    """Arrow pickles the whole of every buffer that a slice points into. Its IPC format cuts them to size."""
    import pyarrow

    if table.get_total_buffer_size() <= 2 * table.nbytes + INLINE_BYTES:
        return NotImplemented
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return _rebuild_table, (sink.getvalue(), isinstance(table, pyarrow.Table))


def _rebuild_table(buffer: Any, is_table: bool) -> Any:
    import pyarrow

    reader = pyarrow.ipc.open_stream(buffer)
    return reader.read_all() if is_table else reader.read_next_batch()


class Memory(ctypes.c_char * (1 << 46)):  # type: ignore[misc]
    """Memory at an address, of any length. Views of it keep it, and whatever it was given to hold, alive."""

    def view(self, size: int) -> memoryview:
        return memoryview(self).cast("B")[:size]


def _writable(address: int, size: int, owner: object) -> pickle.PickleBuffer:
    """Pickle marks a copy read-only when its source was. Nothing writes through this buffer."""
    memory = Memory.from_address(address)
    memory.owner = owner
    return pickle.PickleBuffer(memory.view(size))
