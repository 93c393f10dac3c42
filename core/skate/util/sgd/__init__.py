"""Ray SGD's interface, for older programs. It leads into `skate.train`."""

from skate.util.sgd import torch, utils
from skate.util.sgd.torch import TorchTrainer, TrainingOperator

__all__ = ["TorchTrainer", "TrainingOperator", "torch", "utils"]
