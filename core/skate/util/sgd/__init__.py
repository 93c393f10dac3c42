"""Ray SGD's interface, for older programs. It leads into `skate.train`."""

from skate.util.sgd import torch as torch
from skate.util.sgd import utils
from skate.util.sgd.torch import TorchTrainer, TrainingOperator

__all__ = ["TorchTrainer", "TrainingOperator", "utils"]  # not "torch", or `import *` would hide PyTorch
