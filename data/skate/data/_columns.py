"""Converts one column between Arrow, NumPy and Python values, so that a round trip changes nothing."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from skate.data import _extensions as extensions
from skate.data._extensions import TENSOR_KINDS, ObjectType, is_tensor

ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError)
_EXACT_IN_FLOAT = 2**53
_NUMBERS = {int, float, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd")}
_FAMILIES: list[set[type]] = [
    _NUMBERS,
    {bool, np.bool_},
    {str, np.str_},
    {bytes, np.bytes_},
    *({kind} for kind in (datetime.date, datetime.timedelta, decimal.Decimal, np.datetime64, np.timedelta64)),
]


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def decoded(column: Any) -> Any:
    return column.cast(column.type.value_type) if types.is_dictionary(column.type) else column


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))


def is_of_pandas(kind: pa.DataType) -> bool:
    """Periods and intervals, whose storage alone would be meaningless numbers."""
    return isinstance(kind, pa.BaseExtensionType) and kind.extension_name.startswith("pandas.")


def nan_as_null(column: Any) -> Any:
    if not types.is_floating(column.type) or types.is_float16(column.type):
        return column
    is_nan = pc.is_nan(column)
    return pc.if_else(is_nan, pa.scalar(None, column.type), column) if pc.any(is_nan).as_py() else column


def to_values(column: Any) -> list[Any]:
    kind = column.type
    if isinstance(kind, ObjectType):
        return extensions.unpack_objects(whole(column))
    if is_tensor(kind):
        return list(extensions.unpack_tensors(whole(column), copy=True))
    if is_of_pandas(kind):
        return [
            None if is_gap else one
            for one, is_gap in zip(column.to_pandas(), column.is_null().to_pylist(), strict=True)
        ]
    is_quick = is_text(kind) or (not column.null_count and (is_number(kind) or types.is_boolean(kind)))
    values: list[Any] = column.to_numpy(zero_copy_only=False).tolist() if is_quick else column.to_pylist()
    return values


def to_numpy(column: Any, copy: bool) -> np.ndarray:
    """Integers with gaps become floats with NaN, unless that would round them."""
    array = decoded(whole(column))
    kind = array.type
    if is_tensor(kind):
        arrays = extensions.unpack_tensors(array, copy)
        if not isinstance(arrays, list):
            return arrays
        is_even = len({getattr(one, "shape", None) for one in arrays}) == 1 and not array.null_count
        return np.stack(arrays) if is_even else object_array(arrays)
    if needs_objects(array):
        return object_array(to_values(array))
    return array.to_numpy(zero_copy_only=False, writable=copy)


def needs_objects(column: Any) -> bool:
    """Whether Arrow's own conversion would change the values."""
    kind = column.type
    if is_list(kind):
        return not is_number(kind.value_type) or pc.list_flatten(column).null_count > 0
    if types.is_integer(kind) and 0 < column.null_count < len(column):
        return any(abs(bound) > _EXACT_IN_FLOAT for bound in pc.min_max(column).as_py().values())
    return isinstance(kind, pa.BaseExtensionType) or bool(types.is_nested(kind))


def object_array(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def from_any(values: Any, before: Any = None) -> Any:
    """`before` is the column of the same name in what a function was given, if there was one."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if _is_torch(type(values)):
        values = values.detach().cpu().numpy()
    if hasattr(values, "iloc") and values.ndim == 1:
        return from_series(values, before)
    if isinstance(values, list | tuple | range):
        return from_values(list(values), before)
    array = np.asanyarray(values)
    if not array.ndim:
        raise ValueError(f"it must be an array or a list with an item for each row, not {values!r:.80}")
    if array.ndim > 1 and array.dtype.kind in TENSOR_KINDS:
        return extensions.pack_stacked(array)
    if array.ndim > 1 or array.dtype.kind in "OcV":
        return from_values(list(array) if array.dtype.kind in "cV" else array.tolist(), before)
    column = pa.array(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))
    if before is None:
        return column
    if types.is_timestamp(column.type) and types.is_timestamp(before.type):
        column = column.cast(pa.timestamp(column.type.unit, before.type.tz))
    return _restored(nan_as_null(column) if before.null_count else column, before)


def from_series(series: Any, before: Any = None) -> Any:
    if series.dtype == object or series.dtype.kind == "c":
        values = [None if is_gap else value for value, is_gap in zip(series, series.isna(), strict=True)]
        return from_values(values, before)
    if series.dtype.kind == "f" and before is not None and not before.null_count and _has_nan(before):
        return pa.array(series.to_numpy())
    column = pa.array(series, from_pandas=True)
    if types.is_large_string(column.type):
        with contextlib.suppress(*ARROW_ERRORS):  # over 2 GiB
            column = column.cast(pa.string())
    return _restored(column, before)


def _has_nan(column: Any) -> bool:
    return bool(types.is_floating(column.type) and nan_as_null(column).null_count)


def from_values(values: list[Any], before: Any = None) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if any(map(_is_torch, kinds)):
        return from_values([one.detach().cpu().numpy() if _is_torch(type(one)) else one for one in values], before)
    was = None if before is None else before.type
    if kinds == {np.ndarray} and not (was is not None and is_list(was)) and (tensors := _tensors(values)) is not None:
        return tensors
    with contextlib.suppress(*ARROW_ERRORS, OverflowError, TypeError, ValueError):
        if was is not None and types.is_map(was) and kinds == {list}:
            return pa.array(values, was)
        if _is_plain(values, kinds):
            return _restored(pa.array(values, _type_hint(values, kinds)), before)
    if kinds == {np.ndarray} and (tensors := _tensors(values)) is not None:
        return tensors
    return extensions.pack_objects(values)


def _tensors(values: list[Any]) -> pa.Array | None:
    present = [array for array in values if array is not None]
    dtypes = {array.dtype for array in present}
    if any(dtype.kind not in TENSOR_KINDS for dtype in dtypes):
        return None
    if len(present) == len(values) and len({array.shape for array in present}) == 1:
        stacked = np.stack(present)
        return extensions.pack_stacked(stacked) if stacked.ndim > 1 else pa.array(stacked)
    # An empty array's dtype is an accident: `np.array([])` is of floats.
    return extensions.pack_ragged(
        [one if one is None or one.size else one.astype(bool) for one in values],
        np.result_type(*({array.dtype for array in present if array.size} or dtypes)),
    )


def _is_plain(values: list[Any], kinds: set[type]) -> bool:
    """Arrow also takes values that it cannot give back, such as tuples, sets and dicts with differing keys."""
    if any(kinds <= family for family in _FAMILIES):
        return True
    present = [value for value in values if value is not None]
    if all(issubclass(kind, datetime.datetime) for kind in kinds):
        return len({value.tzinfo is None for value in present}) == 1
    if kinds == {datetime.time}:
        return all(value.tzinfo is None for value in present)
    if kinds == {np.ndarray}:
        return all(array.ndim == 1 and array.dtype != object for array in present)
    if kinds == {list}:
        parts = [list(itertools.chain.from_iterable(present))]
    elif kinds == {dict} and (keys := present[0].keys()) and all(value.keys() == keys for value in present):
        if not all(type(key) is str for key in keys):
            return False
        parts = [[value[key] for value in present] for key in keys]
    else:
        return all(issubclass(kind, datetime.timedelta) for kind in kinds)
    inner = [set(map(type, part)) - {type(None)} for part in parts]
    return all(np.ndarray not in found and _is_plain(part, found) for part, found in zip(parts, inner, strict=True))


def _type_hint(values: list[Any], kinds: set[type]) -> pa.DataType | None:
    """Arrow would drop pandas' nanoseconds, and refuse integers that only fit without a sign."""
    if kinds == {int} and max(filter(None, values), default=0) >= 2**63:
        return pa.uint64()
    if any(hasattr(kind, "nanosecond") for kind in kinds) and any(getattr(one, "nanosecond", 0) for one in values):
        return pa.timestamp("ns", pa.array([next(filter(None, values))]).type.tz)
    if any(hasattr(kind, "nanoseconds") for kind in kinds) and any(getattr(one, "nanoseconds", 0) for one in values):
        return pa.duration("ns")
    return None


def _restored(column: Any, before: Any) -> Any:
    """Give a column the type that it had before its trip, if the trip explains the difference and no value changes."""
    if before is None or column.type == (was := before.type):
        return column
    was_widened = types.is_integer(was) and before.null_count and is_number(column.type)
    if was_widened or _are_kin(column.type, was):
        with contextlib.suppress(*ARROW_ERRORS):
            return column.cast(was)
    return column


def _are_kin(now: pa.DataType, was: pa.DataType) -> bool:
    if types.is_null(now) or now == was:
        return not isinstance(was, pa.BaseExtensionType)
    if is_list(now) and is_list(was):
        return _are_kin(now.value_type, was.value_type)
    if types.is_timestamp(now) and types.is_timestamp(was):
        return bool(now.tz == was.tz)
    tests = (is_text, types.is_decimal, types.is_duration, types.is_time, types.is_date)
    return any(test(now) and test(was) for test in tests)


def _is_torch(kind: type) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and issubclass(kind, tensor)
