"""The argument of an environment's class or creator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

__all__ = ["EnvContext"]


class EnvContext(dict[str, Any]):
    """The `env_config`, and which copy this is. Runners count from 1, and 0 is the algorithm's own process."""

    def __init__(
        self, env_config: Mapping[str, Any], worker_index: int = 0, vector_index: int = 0, num_workers: int = 0
    ) -> None:
        super().__init__(env_config)
        self.worker_index, self.vector_index, self.num_workers = worker_index, vector_index, num_workers
