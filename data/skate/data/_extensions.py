"""Arrow columns for what Arrow has no plain type for: arrays of any shape, and Python objects."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from skate import cloudpickle

TENSOR_KINDS = "biuf"
"""The kinds of NumPy dtype that a tensor column can hold."""


class RaggedTensorType(pa.ExtensionType):  # type: ignore[misc]
    """Each row has its flat values and its shape. Parquet files store the name, hence its version."""

    def __init__(self, value_type: pa.DataType) -> None:
        storage = pa.struct([("data", pa.large_list(value_type)), ("shape", pa.list_(pa.int64()))])
        super().__init__(storage, "skate.ragged_tensor.v1")

    @property
    def value_type(self) -> pa.DataType:
        return self.storage_type.field("data").type.value_type

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> RaggedTensorType:
        return cls(storage_type.field("data").type.value_type)


class ObjectType(pa.ExtensionType):  # type: ignore[misc]
    """Pickles. They are never written to a file or read from one, since loading a pickle runs code."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "skate.python_object")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> ObjectType:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _ObjectScalar


class _ObjectScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        return pickle.loads(self.value.as_py()) if self.is_valid else None


OBJECT = ObjectType()
pa.register_extension_type(OBJECT)
pa.register_extension_type(RaggedTensorType(pa.int8()))


def is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType | RaggedTensorType)


def holds_objects(kind: pa.DataType) -> bool:
    """Whether there are pickles in it, at any depth."""
    if isinstance(kind, pa.BaseExtensionType):
        return isinstance(kind, ObjectType) or holds_objects(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return holds_objects(kind.value_type)
    return any(holds_objects(kind.field(index).type) for index in range(kind.num_fields))


def pack_objects(values: Iterable[Any]) -> pa.Array:
    pickles = [None if value is None else cloudpickle.dumps(value) for value in values]
    return pa.ExtensionArray.from_storage(OBJECT, pa.array(pickles, pa.large_binary()))


def unpack_objects(column: pa.Array) -> list[Any]:
    return [None if data is None else pickle.loads(data) for data in column.storage.to_pylist()]


def pack_stacked(array: np.ndarray) -> pa.Array:
    """The first axis is the rows."""
    if not (size := math.prod(array.shape[1:])):
        return pack_ragged(list(array), array.dtype)
    flat = pa.array(np.ascontiguousarray(array).reshape(-1))
    kind = pa.fixed_shape_tensor(flat.type, array.shape[1:])
    return pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(flat, size))


def pack_ragged(arrays: Sequence[np.ndarray | None], dtype: Any) -> pa.Array:
    present = [np.empty(0, dtype) if array is None else array for array in arrays]
    flat = pa.array(np.concatenate([np.empty(0, dtype), *(array.reshape(-1) for array in present)], dtype=dtype))
    data = pa.LargeListArray.from_arrays(np.cumsum([0, *(array.size for array in present)]), flat)
    shapes = pa.array([array.shape for array in present], pa.list_(pa.int64()))
    missing = pa.array([array is None for array in arrays], pa.bool_())
    storage = pa.StructArray.from_arrays([data, shapes], ["data", "shape"], mask=missing)
    return pa.ExtensionArray.from_storage(RaggedTensorType(flat.type), storage)


def unpack_tensors(column: pa.Array, copy: bool) -> Any:
    """One array if the type fixes the shape and no row is missing. Otherwise a list."""
    present = column.storage.drop_null() if column.null_count else column.storage
    if isinstance(column.type, RaggedTensorType):
        flat = present.field("data").flatten().to_numpy(zero_copy_only=False, writable=copy)
        shapes = present.field("shape").to_pylist()
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64))
        arrays = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
    else:
        arrays = present.flatten().to_numpy(zero_copy_only=False, writable=copy).reshape(-1, *column.type.shape)
    if not column.null_count:
        return arrays
    following = iter(arrays)
    return [next(following) if is_valid else None for is_valid in column.is_valid().to_pylist()]
