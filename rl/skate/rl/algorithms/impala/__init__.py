"""IMPALA and its config, under their older names too."""

from skate.rl.algorithms.impala.impala import IMPALA, IMPALAConfig

__all__ = ["IMPALA", "IMPALAConfig", "Impala", "ImpalaConfig"]

Impala, ImpalaConfig = IMPALA, IMPALAConfig
