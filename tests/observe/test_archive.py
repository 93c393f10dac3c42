"""A node's finished tasks come back whole and newest first, wherever the limit falls among the packs."""

import pytest

from skate._node.history import Archive, Attempt


@pytest.mark.parametrize("most", [1000, 1234, 3210])
@pytest.mark.parametrize("count", [0, 1, 500, 999, 1000, 1001, 1300, 3499, 3500])
def test_it_keeps_the_latest(most, count):
    attempts = [
        Attempt(b"%d" % n, "é", "job", None, n, 1.5, 0, 2.5, n / 7, 0, 0.1, b"w", 9, None) for n in range(count)
    ]
    archive = Archive(most)
    for attempt in attempts:
        archive.append(attempt)
    assert [one for some in archive.slices() for one in some] == attempts[::-1][:most]
    assert len(archive) == min(most, count)
