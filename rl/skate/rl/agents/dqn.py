"""DQN under its oldest names."""

from skate.rl.algorithms.dqn import DQN, DQNConfig

__all__ = ["DEFAULT_CONFIG", "DQNTrainer"]

DQNTrainer = DQN
DEFAULT_CONFIG = DQNConfig().to_dict()
