"""Shared memory for the ranks of one machine, and a socket between each two of them to wait on."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import struct
import uuid
from collections.abc import Callable, Sequence
from typing import Any

_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("3i")

Gather = Callable[[Any], Sequence[Any]]
"""Takes each rank's value, and gives them all to every rank."""


class Mesh:
    """The memory has no name and the sockets no file, so nothing is left behind however the ranks end."""

    def __init__(self, rank: int, links: dict[int, socket.socket], memory: mmap.mmap, timeout_s: float) -> None:
        self.rank, self.size, self.memory = rank, len(links) + 1, memory
        self._links, self._timeout_s = links, timeout_s
        for link in links.values():
            link.settimeout(timeout_s)

    @staticmethod
    def connect(rank: int, size_bytes: int, gather: Gather, timeout_s: float) -> Mesh | None:
        """Every rank calls this. If any cannot take part, say for want of memory, they all get None."""
        with contextlib.ExitStack() as always, contextlib.ExitStack() as undo:
            listener = always.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(name := f"\0skate-train-{uuid.uuid4().hex}")
            listener.listen(socket.SOMAXCONN)
            listener.settimeout(timeout_s)
            names = gather(name)
            try:
                links = {peer: undo.enter_context(_dial(names[peer], rank)) for peer in range(rank)}
                descriptor = _reserve(size_bytes, always) if rank == 0 else -1
                is_ready = True
            except OSError:
                is_ready = False
            if not all(gather(is_ready)):
                return None
            while len(links) < len(names) - 1:
                link = undo.enter_context(listener.accept()[0])
                if _is_same_user(link):
                    links[_RANK.unpack(link.recv(_RANK.size))[0]] = link
                else:
                    link.close()
            if rank == 0:
                for link in links.values():
                    socket.send_fds(link, [b"m"], [descriptor])
            else:
                if not (descriptors := socket.recv_fds(links[0], 1, 1)[1]):
                    raise _lost(rank, 0)
                always.callback(os.close, descriptor := descriptors[0])
            mesh = Mesh(rank, links, mmap.mmap(descriptor, size_bytes), timeout_s)
            undo.pop_all()
            return mesh

    def exchange(self, note: bytes) -> list[bytes]:
        """Send a note of a fixed size to every peer, and sleep until theirs have come.

        What a rank wrote to the memory before it called this, the others can read afterwards.
        """
        peer, notes = -1, []
        try:
            for peer, link in self._links.items():  # noqa: B007 (the error names it)
                link.sendall(note, socket.MSG_NOSIGNAL)
            for peer, link in self._links.items():  # noqa: B007
                notes.append(link.recv(len(note)))
                if len(notes[-1]) != len(note):
                    raise ConnectionResetError
        except TimeoutError:
            raise RuntimeError(f"Timed out waiting {self._timeout_s:g} s for the gradients of rank {peer}.") from None
        except ConnectionError:
            raise _lost(self.rank, peer) from None
        return notes

    def close(self) -> None:
        for link in self._links.values():
            link.close()


def _lost(rank: int, peer: int) -> RuntimeError:
    return RuntimeError(f"Rank {rank} lost its link to rank {peer}, which has ended or dropped its model.")


def _dial(name: str, rank: int) -> socket.socket:
    with contextlib.ExitStack() as undo:
        link = undo.enter_context(socket.socket(socket.AF_UNIX))
        link.connect(name)
        link.sendall(_RANK.pack(rank))
        undo.pop_all()
        return link


def _is_same_user(link: socket.socket) -> bool:
    """A socket without a file has no permissions either."""
    _, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _reserve(size_bytes: int, always: contextlib.ExitStack) -> int:
    descriptor = os.memfd_create("skate-gradients")
    always.callback(os.close, descriptor)
    os.posix_fallocate(descriptor, 0, size_bytes)  # or a shortage would come later, as SIGBUS
    return descriptor
