"""PPO under its oldest names."""

from skate.rl.algorithms.ppo import PPO, PPOConfig

__all__ = ["DEFAULT_CONFIG", "PPOTrainer"]

PPOTrainer = PPO
DEFAULT_CONFIG = PPOConfig().to_dict()
