"""A policy's networks."""

import skate.rl._extra  # noqa: F401
from skate.rl.core.rl_module.default_model_config import DefaultModelConfig
from skate.rl.core.rl_module.rl_module import RLModule, RLModuleSpec

__all__ = ["DefaultModelConfig", "RLModule", "RLModuleSpec"]
