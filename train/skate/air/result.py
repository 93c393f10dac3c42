"""An older home of `Result`."""

from skate.train import Result

__all__ = ["Result"]
