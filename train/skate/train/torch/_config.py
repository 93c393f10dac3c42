"""The options of the process group."""

from __future__ import annotations

from dataclasses import dataclass

from skate._common.checks import check_amount, check_choice, check_type


@dataclass
class TorchConfig:
    """`backend=None` is NCCL when each rank has GPUs of its own, and Gloo otherwise."""

    backend: str | None = None
    init_method: str = "env"
    timeout_s: float = 1800
    shared_memory: bool = True
    """Whether CPU ranks on one node average their gradients through shared memory."""

    def __post_init__(self) -> None:
        check_type("backend", self.backend, (str, type(None)), 'a name such as "gloo" or "nccl"')
        check_choice("init_method", self.init_method, ("env", "tcp"))
        check_amount("timeout_s", self.timeout_s)
        if not self.timeout_s:
            raise ValueError("timeout_s must be above 0.")
        check_type("shared_memory", self.shared_memory, bool, "True or False")
