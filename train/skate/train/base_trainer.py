"""An older home of `TrainingFailedError`."""

from skate.train.error import TrainingFailedError

__all__ = ["TrainingFailedError"]
