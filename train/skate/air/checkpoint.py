"""An older home of `Checkpoint`."""

from skate.train import Checkpoint

__all__ = ["Checkpoint"]
