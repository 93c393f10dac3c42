"""Deep Q-learning.

Mnih et al. (2015), with the double targets of van Hasselt et al. (2016) and the dueling network of Wang et al. (2016).
The n-step returns and the priorities come from the replay buffer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from skate.rl._learner import Tensors
from skate.rl._networks import Builder
from skate.rl._options import (
    AMOUNT,
    DICT,
    FLAG,
    FRACTION,
    NONE,
    POSITIVE,
    Schedule,
    one_of,
    only,
    option,
    schedule,
    settings,
    value_at,
    whole,
)
from skate.rl.algorithms._off_policy import OffPolicyAlgorithm, OffPolicyConfig, OffPolicyLearner
from skate.rl.core import Columns
from skate.rl.core.rl_module import RLModule

__all__ = ["DQN", "DQNConfig"]

_OLD_EPSILON_KEYS = {
    "type": only("EpsilonGreedy", "DQN explores by EpsilonGreedy."),
    "initial_epsilon": option(1.0, FRACTION),
    "final_epsilon": option(0.02, FRACTION),
    "epsilon_timesteps": option(10_000, POSITIVE),
}


class DQNConfig(OffPolicyConfig):
    _ALGORITHM = "DQN"
    _MODEL_DEFAULTS: ClassVar[dict[str, Any]] = {"head_fcnet_hiddens": [256]}

    lr: Schedule = option(5e-4, schedule(AMOUNT))
    grad_clip: float | None = option(40.0, POSITIVE | NONE)
    min_sample_timesteps_per_iteration: int = option(1000, whole(0))
    replay_buffer_config: dict[str, Any] = option({"type": "PrioritizedEpisodeReplayBuffer", "capacity": 50_000}, DICT)
    epsilon: Schedule = option([(0, 1.0), (10_000, 0.05)], schedule(FRACTION))
    double_q: bool = option(True, FLAG)
    dueling: bool = option(True, FLAG)
    td_error_loss_fn: str = option("huber", one_of("huber", "mse"))
    noisy: bool = only(False, "Explore with epsilon.")
    num_atoms: int = only(1, "DQN learns each action's mean return.")

    def _check_exploration(self, given: dict[str, Any]) -> None:
        self._epsilon()

    def _epsilon(self) -> Schedule:
        old = settings("exploration_config", self.exploration_config, _OLD_EPSILON_KEYS)
        if self.exploration_config.keys() <= {"type"}:
            return self.epsilon
        return [(0, old["initial_epsilon"]), (old["epsilon_timesteps"], old["final_epsilon"])]

    def _model(self) -> dict[str, Any]:
        return super()._model() | {"dueling": self.dueling}


class QNetwork(nn.Module):  # type: ignore[misc]
    def __init__(self, builder: Builder, action_count: int, dueling: bool) -> None:
        super().__init__()
        self.encoder, width = builder.encoder()
        self.action_head = builder.head(width, action_count)
        self.value_head = builder.head(width, 1) if dueling else None

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        encoded = self.encoder(features)
        scores = self.action_head(encoded)
        return scores if self.value_head is None else self.value_head(encoded) + scores - scores.mean(1, keepdim=True)


class DQNModule(RLModule):
    def _build(self, builder: Builder) -> None:
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"DQN needs a Discrete action space, not {self.action_space}. Use PPO, or SAC for a Box.")
        self.q = QNetwork(builder, self.actions.output_count, self.model_config["dueling"])
        self.register_buffer("epsilon", torch.ones(()))  # it reaches runners and checkpoints with the weights

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.q(features)

    def choose(self, outputs: torch.Tensor, explore: bool, generator: torch.Generator | None = None) -> torch.Tensor:
        best = outputs.argmax(1)
        if not explore:
            return best
        strays = torch.rand(len(best), generator=generator) < self.epsilon.item()
        others = torch.randint(outputs.shape[1], best.shape, generator=generator)
        return torch.where(strays, others, best.cpu()).to(best.device)

    def _results(self, batch: Mapping[str, Any], explore: bool) -> Tensors:
        q = super()._results(batch, explore)[Columns.ACTION_DIST_INPUTS]
        return {Columns.ACTIONS: self.actions(self.choose(q, explore)), "qf_preds": q}


class DQNLearner(OffPolicyLearner):
    def followed(self) -> nn.Module:
        return self.module.q

    def loss(self, batch: Tensors) -> tuple[torch.Tensor, Tensors]:
        config, module = self.config, self.module
        with torch.no_grad():
            following = module.features(batch["next_obs"])
            next_q = self.target(following)
            best = (module.q(following) if config.double_q else next_q).argmax(1, keepdim=True)
            targets = batch["rewards"] + batch["discounts"] * next_q.gather(1, best).squeeze(1)

        q = module.q(module.features(batch["obs"])).gather(1, batch["actions"].unsqueeze(1)).squeeze(1)
        distance = functional.huber_loss if config.td_error_loss_fn == "huber" else functional.mse_loss
        loss = (batch["weights"] * distance(q, targets, reduction="none")).mean()
        td_errors = (targets - q.detach()).abs()
        return loss, {
            "qf_loss": loss,
            "qf_mean": q.detach().mean(),
            "td_error_mean": td_errors.mean(),
            "td_errors": td_errors,
        }


class DQN(OffPolicyAlgorithm):
    _config_class, _module_class, _learner_class = DQNConfig, DQNModule, DQNLearner

    def training_step(self) -> None:
        self._set_epsilon()
        super().training_step()

    def _result(self) -> dict[str, Any]:
        result = super()._result()
        result["env_runners"]["epsilon"] = self._set_epsilon()
        return result

    def _set_epsilon(self) -> float:
        epsilon = value_at(self.config._epsilon(), self._sampled.lifetime_steps)
        self._module.epsilon.fill_(epsilon)
        return epsilon
