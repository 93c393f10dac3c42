"""The base class of callbacks, under its older name."""

from skate.rl.callbacks import RLlibCallback

__all__ = ["DefaultCallbacks"]

DefaultCallbacks = RLlibCallback
