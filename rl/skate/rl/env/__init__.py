"""What environments are given, and what is raised about them."""

import skate.rl._extra  # noqa: F401
from skate.rl.env.env_context import EnvContext
from skate.rl.env.env_error import EnvError
from skate.rl.env.multi_agent_env import MultiAgentEnv

__all__ = ["EnvContext", "EnvError", "MultiAgentEnv"]
