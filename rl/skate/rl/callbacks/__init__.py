"""Hooks into training."""

from skate.rl.callbacks.callbacks import RLlibCallback

__all__ = ["RLlibCallback"]
