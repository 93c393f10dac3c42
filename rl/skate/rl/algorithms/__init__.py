"""The algorithms. Each one's update rule is in the file that has its name."""

import skate.rl._extra  # noqa: F401
from skate.rl.algorithms.algorithm import Algorithm
from skate.rl.algorithms.algorithm_config import AlgorithmConfig
from skate.rl.algorithms.dqn import DQN, DQNConfig
from skate.rl.algorithms.impala import IMPALA, IMPALAConfig
from skate.rl.algorithms.ppo import PPO, PPOConfig
from skate.rl.algorithms.sac import SAC, SACConfig

__all__ = [
    "DQN",
    "IMPALA",
    "PPO",
    "SAC",
    "Algorithm",
    "AlgorithmConfig",
    "DQNConfig",
    "IMPALAConfig",
    "PPOConfig",
    "SACConfig",
]
