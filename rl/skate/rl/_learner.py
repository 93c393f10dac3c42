"""What every update rule shares: a step of gradient descent, and state that can be saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from skate.rl import _seeds
from skate.rl._adam import Adam
from skate.rl._options import Schedule, value_at
from skate.rl._runner import Batch

Tensors = dict[str, torch.Tensor]

_CLIPS = {
    "global_norm": nn.utils.clip_grad_norm_,
    "norm": lambda parameters, limit: [nn.utils.clip_grad_norm_(each, limit) for each in parameters],
    "value": nn.utils.clip_grad_value_,
}


@dataclass
class Update:
    metrics: dict[str, float]
    td_errors: np.ndarray | None
    """From an off-policy rule, one for each transition."""


class Learner(nn.Module):  # type: ignore[misc]
    """A subclass defines `loss`. It keeps its own state, such as target networks, in submodules and buffers."""

    def __init__(self, config: Any, module: Any) -> None:
        super().__init__()
        self.config, self.module = config, module
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.set_up()
        self.to(module.device)
        groups = self.parameter_groups()
        self._schedules = [schedule for _, schedule in groups]
        self._optimizer = Adam((group for group, _ in groups), config.adam_epsilon)
        self._loss: Callable[[Tensors], tuple[torch.Tensor, Tensors]] = self.loss
        self._rank, self._rank_count = 0, 1

    def set_up(self) -> None:
        """Add submodules and buffers."""

    def parameter_groups(self) -> list[tuple[Iterable[nn.Parameter], Schedule]]:
        """Each has its learning rate, and its gradients are clipped by themselves."""
        return [(self.module.parameters(), self.config.lr)]

    def loss(self, batch: Tensors) -> tuple[torch.Tensor, Tensors]:
        """The loss, and what to report. `td_errors` among that sets the priorities of replay."""
        raise NotImplementedError

    def learn(self, batch: Tensors) -> Tensors:
        """Learn from a batch, by default in one step."""
        return self.descend(batch)

    def descend(self, batch: Tensors) -> Tensors:
        loss, report = self._loss(batch)
        for weights in self._optimizer.parameters:
            weights.grad = None
        loss.backward()
        if self.config.grad_clip is not None:
            for group in self._optimizer.groups:
                _CLIPS[self.config.grad_clip_by](group, self.config.grad_clip)
        self._optimizer.step(self._rates)
        return {name: value.detach() for name, value in (report | {"total_loss": loss}).items()}

    def now(self, schedule: Schedule) -> float:
        return value_at(schedule, self.steps_sampled)

    def update(self, batch: Batch, steps_sampled: int, seeds: np.random.SeedSequence) -> Update:
        self.steps_sampled = steps_sampled
        self._seeds = _seeds.branch(seeds, self._rank, int(self.updates))
        self._rates = [self.now(schedule) for schedule in self._schedules]
        has_modes = self.module.blueprint.network is not None  # a user's may have dropout
        try:
            if has_modes:
                self.module.train()
            report = self.learn(
                {name: torch.as_tensor(each, device=self.module.device) for name, each in batch.items()}
            )
        finally:
            if has_modes:
                self.module.eval()
        self.updates += 1
        td_errors = report.pop("td_errors", None)
        metrics = {name: float(value) for name, value in report.items()}
        if not math.isfinite(metrics["total_loss"]):
            raise FloatingPointError(
                f"Training has diverged after {steps_sampled:,} steps: {metrics}. Restore a checkpoint, and lower the "
                'learning rate, set grad_clip, scale the rewards or set observation_filter="MeanStdFilter".'
            )
        metrics["default_optimizer_learning_rate"] = self._rates[0]
        return Update(metrics, None if td_errors is None else td_errors.cpu().numpy())

    def generator(self) -> torch.Generator:
        """This update's own random stream, so that none has to be saved."""
        return _seeds.generator(self._seeds)

    def join_ranks(self, prepare_model: Callable[..., Any]) -> None:
        """Average gradients with the other members of the process group from now on."""
        options = {"find_unused_parameters": self.module.blueprint.network is not None}
        loss = _Loss(self._optimizer.parameters, self.loss)
        self._loss = prepare_model(loss, False, parallel_strategy_kwargs=options).__call__
        self._rank, self._rank_count = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def mean_over_ranks(self, value: torch.Tensor) -> torch.Tensor:
        if self._rank_count > 1:
            torch.distributed.all_reduce(value := value / self._rank_count)
        return value

    def get_state(self) -> dict[str, Any]:
        """All but the module's, on the CPU. Learning rates are left out, since they are the config's to set."""
        own = {name: value.cpu() for name, value in self.state_dict().items() if not name.startswith("module.")}
        return {"own": own, "optimizer": self._optimizer.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state["own"], strict=False)
        self._optimizer.set_state(state["optimizer"])


class _Loss(nn.Module):  # type: ignore[misc]
    """What DDP wraps: the trained parameters, and none of the buffers that it would broadcast at every step."""

    def __init__(self, parameters: list[nn.Parameter], loss: Callable[[Tensors], Any]) -> None:
        super().__init__()
        self.trained, self._loss = nn.ParameterList(parameters), loss

    def forward(self, batch: Tensors) -> Any:
        return self._loss(batch)
