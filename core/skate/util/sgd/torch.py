"""Ray SGD for PyTorch."""

from skate.train._sgd.operator import TrainingOperator
from skate.train._sgd.trainer import TorchTrainer

__all__ = ["TorchTrainer", "TrainingOperator"]
