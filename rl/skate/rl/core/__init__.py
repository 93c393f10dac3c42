"""Policies, and the names of their inputs, outputs and places in a checkpoint."""

from skate.rl.core.columns import Columns

__all__ = [
    "COMPONENT_LEARNER",
    "COMPONENT_LEARNER_GROUP",
    "COMPONENT_RL_MODULE",
    "DEFAULT_MODULE_ID",
    "DEFAULT_POLICY_ID",
    "Columns",
]

COMPONENT_LEARNER = "learner"
COMPONENT_LEARNER_GROUP = "learner_group"
COMPONENT_RL_MODULE = "rl_module"
DEFAULT_MODULE_ID = DEFAULT_POLICY_ID = "default_policy"
