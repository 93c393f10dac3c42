"""The engine behind `init(local_mode=True)`, which runs everything in the calling process.

A call that can start at once runs inside `.remote()`, on the caller's thread, where a debugger can step into it.
One that must wait, or must overlap with others, gets a thread or its actor's event loop.
"""

from skate._local.engine import LocalEngine

__all__ = ["LocalEngine"]
