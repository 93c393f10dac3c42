"""Multi-agent training is not supported. Its base class exists so that programs can be imported."""

import gymnasium

__all__ = ["MultiAgentEnv"]

REFUSAL = "Skate does not support multi-agent training. Train one agent, with the others inside a gymnasium.Env."


class MultiAgentEnv(gymnasium.Env):  # type: ignore[misc]
    """A subclass can be defined and stepped, but algorithms refuse it."""
