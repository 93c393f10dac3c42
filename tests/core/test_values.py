"""What goes in comes out, and large arrays come out without a copy."""

import collections
import dataclasses
import enum

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest

import skate
from probes import MiB, call, echo, stored_bytes
from support import until

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


def round_trips(value):
    """The value after each way that it can travel."""
    ref = skate.put(value)
    return skate.get([ref, echo.remote(ref), echo.remote(value)])


def test_plain_values_keep_their_type_and_content():
    values = [None, True, 2**100, -0.5, 1j, "", "é\ud800", b"", bytearray(b"x"), (1, [2]), {1: {2}}, range(3)]
    values += ["x" * MiB, b"y" * MiB, bytearray(MiB), list(range(100_000)), collections.OrderedDict(a=1)]
    for value in values:
        assert all(type(copy) is type(value) and copy == value for copy in round_trips(value))


def test_sizes_around_the_inline_limit_are_intact():
    for size in range(32 * 1024 - 40, 32 * 1024 + 8, 3):
        value = np.random.default_rng(size).bytes(size)
        assert round_trips(value) == [value] * 3


def test_local_classes_come_back_as_themselves():
    @dataclasses.dataclass
    class Point:
        x: int

    Colour = enum.Enum("Colour", "RED GREEN")
    assert round_trips([Point(1), Colour.RED]) == [[Point(1), Colour.RED]] * 3


def test_returned_instance_leaves_the_drivers_class_alone():
    class Settings:
        level = 1

    ref = call.remote(Settings)
    skate.wait([ref])
    Settings.level = 2
    assert isinstance(skate.get(ref), Settings)
    assert Settings.level == 2


def test_shared_and_cyclic_structure_is_kept():
    part = []
    whole = [part, part]
    whole.append(whole)
    assert all(copy[0] is copy[1] and copy[2] is copy for copy in round_trips(whole))


def test_put_stores_a_snapshot_and_get_returns_a_copy():
    value = [1]
    ref = skate.put(value)
    value.append(2)
    skate.get(ref).append(3)
    assert skate.get(ref) == [1]


@pytest.mark.parametrize("side", [4, 400])
@pytest.mark.not_on_ray("large arrays are read-only")
def test_arrays_of_every_layout_are_equal_and_writable(side):
    square = np.arange(side * side).reshape(side, side)
    frozen = square.copy()
    frozen.flags.writeable = False
    layouts = [square, square.T, square[::2, ::-3], square[:0], frozen, np.array(3.5), np.broadcast_to(1, (side, side))]
    kinds = [square.astype(kind) for kind in (bool, ">f4", "datetime64[s]", "U6", object, [("a", "i2"), ("b", "f8")])]
    for array in layouts + kinds:
        for copy in round_trips(array):
            np.testing.assert_array_equal(copy, array, strict=True)
            assert copy.flags.writeable


@pytest.mark.parametrize("length", [10, 10_000, 1_000_000])
@pytest.mark.not_on_ray("large arrays are read-only")
def test_writing_to_a_received_array_changes_no_other_copy(length):
    def scribble(array):
        array += 1
        return array.sum()

    ref = skate.put(np.zeros(length))
    first, second = skate.get([ref, ref])
    assert scribble(first) == length
    assert skate.get([call.remote(scribble, ref) for _ in range(4)]) == [length] * 4
    assert not second.any()
    assert not skate.get(ref).any()


def make_tensor():
    return pytest.importorskip("torch").ones(4 * MiB).double()


@pytest.mark.parametrize(
    ("make", "total"),
    [
        pytest.param(lambda: {"in": [np.ones(4 * MiB)]}, lambda value: value["in"][0].sum(), id="numpy"),
        pytest.param(lambda: pd.DataFrame({"a": np.ones(4 * MiB)}), lambda value: value.a.values.sum(), id="pandas"),
        pytest.param(lambda: pa.table({"a": np.ones(4 * MiB)}), lambda value: value[0].to_numpy().sum(), id="arrow"),
        pytest.param(
            make_tensor, lambda value: value.sum().item(), id="torch", marks=pytest.mark.not_on_ray("it copies")
        ),
    ],
)
def test_ten_gets_of_a_large_value_copy_nothing(make, total):
    ref = skate.put(make())
    assert total(skate.get(ref)) == 4 * MiB
    before = anonymous_bytes()
    values = [skate.get(ref) for _ in range(10)]
    assert [total(value) for value in values] == [4 * MiB] * 10
    assert anonymous_bytes() - before < 32 * MiB


def anonymous_bytes():
    """Resident memory that is this process's alone."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@pytest.mark.parametrize("rows", [3, pytest.param(100_000, marks=pytest.mark.not_on_ray("large frames are read-only"))])
def test_frames_and_tables_are_equal(rows):
    frame = pd.DataFrame({"number": np.arange(rows), "when": pd.Timestamp("2020-01-01"), "word": "text"})
    frame["kind"] = pd.Categorical(frame.number % 2)
    for copy in round_trips(frame):
        pd.testing.assert_frame_equal(copy, frame)
        copy.loc[0, "number"] = -1
    table = pa.Table.from_pandas(frame)
    assert all(copy.equals(table) for copy in round_trips(table))


def test_tensors_keep_their_type_and_are_copy_on_write():
    torch = pytest.importorskip("torch")
    large = torch.rand(600, 600)
    for tensor in (large, large.T, large[5], large.bfloat16(), torch.tensor(2), torch.ones(3, requires_grad=True)):
        for copy in round_trips(tensor):
            torch.testing.assert_close(copy, tensor, rtol=0, atol=0)
            assert copy.requires_grad == tensor.requires_grad
    ref = skate.put(large)
    skate.get(ref).zero_()
    assert torch.equal(skate.get(ref), large)


@pytest.mark.parametrize(
    "make",
    [lambda: np.ones(4 * MiB), lambda: pa.table({"a": np.ones(4 * MiB)}), make_tensor],
    ids=["numpy", "arrow", "torch"],
)
def test_slice_is_stored_without_the_rest(make):
    ref = skate.put(make()[:100_000])
    assert until(stored_bytes) < 2 * MiB
    assert len(skate.get(ref)) == 100_000


@pytest.mark.not_on_ray("the layout is Ray's")
def test_large_arrays_are_stored_from_the_middle_of_a_page_and_small_ones_are_packed():
    arrays = [np.arange(size, dtype=np.uint8) for size in (2**20 + 1, 40_001, 40_001, 2**21)]
    found = skate.get(skate.put(arrays))
    assert all(map(np.array_equal, found, arrays))
    first, second, third, fourth = (array.ctypes.data for array in found)
    assert first % 4096 == fourth % 4096 == 2048
    assert second % 64 == 0
    assert third - second == 40_064
