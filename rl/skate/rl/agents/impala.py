"""IMPALA under its oldest names."""

from skate.rl.algorithms.impala import IMPALA, IMPALAConfig

__all__ = ["DEFAULT_CONFIG", "ImpalaTrainer"]

ImpalaTrainer = IMPALA
DEFAULT_CONFIG = IMPALAConfig().to_dict()
