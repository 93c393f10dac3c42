"""How a node asks for another's bytes, and keeps its own while they are on their way."""

import os
import random
from types import SimpleNamespace

import pytest

from skate._node.cluster.peers import Peer
from skate._node.cluster.sources import Sources
from skate._node.cluster.transfers import Transfer, Transfers
from skate._wire.messages import Blob
from skate._wire.peers import Read

MIB = 2**20
CONTENT = random.Random(0).randbytes(41 * MIB + 7)


def copy(path, ticks_a_chunk):
    """Return the reads that it took."""
    transfers, peer, outcomes, reads, now = Transfers(), Peer(b"far", {}), [], [], 0.0
    with open(path, "wb") as file:
        transfers.begin(Transfer(peer, "package", len(CONTENT), file.fileno(), 0, outcomes.append))
        while not outcomes:
            for read in peer.take_packet().messages:
                reads.append(read)
                for _ in range(ticks_a_chunk):
                    transfers.tick(now := now + 0.1)
                chunk = memoryview(CONTENT)[read.start : read.start + read.size]
                transfers.on_chunk(read.transfer, read.start, [chunk[:1000], chunk[1000:]])
    assert outcomes == [None] and path.read_bytes() == CONTENT
    return reads


@pytest.mark.parametrize(("ticks_a_chunk", "largest"), [(0, 8 * MIB), (15, 2 * MIB)], ids=["fast link", "slow link"])
def test_chunks_grow_only_on_a_fast_link_and_none_is_asked_for_twice(tmp_path, ticks_a_chunk, largest):
    sizes = [read.size for read in copy(tmp_path / "copy", ticks_a_chunk)]
    assert (max(sizes), sum(sizes)) == (largest, len(CONTENT))


def test_a_span_is_kept_until_the_last_part_of_its_chunk_is_sent():
    pins, parts, stored = [], [], os.urandom(MIB)
    objects = SimpleNamespace(entries={b"id": None}, has_span=lambda blob: True, pin=pins.append, unpin=pins.remove)
    store = SimpleNamespace(descriptors=(-1, -1), window=memoryview(bytearray(stored)))
    transport = SimpleNamespace(send_chunk=lambda node, transfer, start, data: parts.extend([data[:9], data[9:]]))
    sources = Sources(SimpleNamespace(call_soon=lambda call: call()), objects, store, None, transport)
    sources.on_read(Peer(b"far", {}), Read(0, Blob(b"id", False, 0, [MIB]), 1, MIB - 1))
    assert b"".join(parts) == stored[1:]
    parts.pop()
    assert pins
    parts.pop()
    assert not pins
