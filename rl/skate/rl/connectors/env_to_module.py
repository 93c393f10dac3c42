"""What `env_runners(env_to_module_connector=...)` may return. These only say what is wanted: the policy does it."""

from __future__ import annotations

from typing import Any

__all__ = ["FlattenObservations", "MeanStdFilter"]


class FlattenObservations:
    """Observations are always flattened, so this changes nothing."""

    def __init__(self, input_observation_space: Any = None, input_action_space: Any = None) -> None:
        pass


class MeanStdFilter:
    """The same as `observation_filter="MeanStdFilter"`."""
