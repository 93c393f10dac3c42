"""SAC under its oldest names."""

from skate.rl.algorithms.sac import SAC, SACConfig

__all__ = ["DEFAULT_CONFIG", "SACTrainer"]

SACTrainer = SAC
DEFAULT_CONFIG = SACConfig().to_dict()
