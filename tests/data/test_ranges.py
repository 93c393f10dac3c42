"""Each way of finding a row's range agrees with counting the bounds that it has passed."""

import numpy as np
import pyarrow as pa
import pytest

from skate.data._operators.keys import Keys
from skate.data._operators.ranges import choose_ranges


@pytest.mark.parametrize("count", [2, 20, 300])
@pytest.mark.parametrize("is_descending", [False, True])
@pytest.mark.parametrize("null_share", [0, 0.3, 1])
@pytest.mark.parametrize(("kind", "base"), [("float32", -20), ("int8", 87), ("uint64", 2**64 - 41), ("string", 100)])
def test_rows_go_to_their_range(count, is_descending, null_share, kind, base):
    random, keys = np.random.default_rng(count), Keys(("x",), (is_descending,))

    def table(offsets, mask=None):
        whole = pa.array([base + int(one) for one in offsets], "uint64" if base > 0 else "int64", mask=mask)
        return pa.table({"x": whole.cast(kind)})

    samples = [keys.of(table(random.integers(1, 20, 200) * 2, random.random(200) < null_share)) for _ in range(3)]
    ranges, rows = choose_ranges(keys, samples, count, [0, 10, 20]), table(range(41))
    bounds = [pair for pair in zip(ranges.bounds[0].to_pylist(), ranges.positions, strict=True) if pair[0] is not None]
    for position in (0, 10, 20):
        expected = [
            sum(start <= position if value == bound else (value < bound) == is_descending for bound, start in bounds)
            for value in rows["x"].to_pylist()
        ]
        assert ranges(rows, position)[1].tolist() == expected
