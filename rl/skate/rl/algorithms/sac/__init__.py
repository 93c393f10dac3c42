"""SAC and its config."""

from skate.rl.algorithms.sac.sac import SAC, SACConfig

__all__ = ["SAC", "SACConfig"]
