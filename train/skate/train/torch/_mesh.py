"""Shared memory for the ranks of one machine, and a socket between each two of them to wait on."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import struct
import uuid
from collections.abc import Callable, Sequence
from typing import Any

_MFD_CLOEXEC = 1
_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("3i")

Gather = Callable[[Any], Sequence[Any]]
"""Takes each rank's value, and gives them all to every rank."""


class Mesh:
    """The memory has no name and the sockets no file, so nothing is left behind however the ranks end.

    A rank keeps its links for life. So a link closes only when a peer has died, and then at once.
    """

    def __init__(self, rank: int, links: dict[int, socket.socket], timeout_s: float) -> None:
        self.rank, self.size = rank, len(links) + 1
        self.allocations = 0
        self._links, self._timeout_s = links, timeout_s
        for link in links.values():
            link.settimeout(timeout_s)

    @staticmethod
    def connect(rank: int, gather: Gather, timeout_s: float) -> Mesh | None:
        """Every rank calls this. If any cannot reach the others, say from another container, they all get None."""
        with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as undo:
            listener.bind(name := f"\0skate-train-{uuid.uuid4().hex}")
            listener.listen(socket.SOMAXCONN)
            listener.settimeout(timeout_s)
            names, links = gather(name), {}
            with contextlib.suppress(OSError):
                for peer in range(rank):
                    links[peer] = undo.enter_context(_dial(names[peer], rank))
            if not all(gather(len(links) == rank)):
                return None
            while len(links) < len(names) - 1:
                link = undo.enter_context(listener.accept()[0])
                if _is_same_user(link):
                    links[_RANK.unpack(link.recv(_RANK.size))[0]] = link
                else:
                    link.close()
            undo.pop_all()
            return Mesh(rank, links, timeout_s)

    def allocate(self, size_bytes: int) -> mmap.mmap | None:
        """Every rank calls this, and they get the same memory, or all get None if there is not enough."""
        self.allocations += 1
        with contextlib.ExitStack() as opened:
            if self.rank == 0:
                descriptors = _reserve(size_bytes, opened)
                for link in self._links.values():
                    socket.send_fds(link, [b"m"], descriptors)
            else:
                descriptors = socket.recv_fds(self._links[0], 1, 1)[1]
                for descriptor in descriptors:
                    opened.callback(os.close, descriptor)
            memory = None
            with contextlib.suppress(OSError):
                memory = mmap.mmap(descriptors[0], size_bytes) if descriptors else None
        return None if b"n" in self.exchange(b"n" if memory is None else b"y") else memory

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
            raise RuntimeError(f"Rank {self.rank} lost its link to rank {peer}, which has ended.") from None
        return notes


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


def _reserve(size_bytes: int, opened: contextlib.ExitStack) -> list[int]:
    """The descriptor of that much memory, or none."""
    try:
        opened.callback(os.close, descriptor := _memory_file())
        os.posix_fallocate(descriptor, 0, size_bytes)  # or a shortage would come later, as SIGBUS
    except OSError:
        return []
    return [descriptor]


def _memory_file() -> int:
    """conda's builds of Python lack `os.memfd_create`."""
    if (descriptor := int(ctypes.CDLL(None, use_errno=True).memfd_create(b"skate-gradients", _MFD_CLOEXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
