"""Keeps a second program from writing to a folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
"""What NFS without its lock service, and Lustre without the `flock` option, answer."""


@contextlib.contextmanager
def sole_writer(path: str | os.PathLike[str], if_taken: Exception, *, is_optional: bool = False) -> Iterator[bool]:
    """Hold the lock file at `path`. If it is optional and the file system has no locks, give False instead."""
    with open(path, "ab") as lock, contextlib.ExitStack() as held:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise if_taken from None
        except OSError as error:
            if not (is_optional and error.errno in _NO_LOCKS):
                raise
            is_held = False
        else:
            # Closing would leave it with any child that was forked meanwhile.
            held.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            is_held = True
        yield is_held
