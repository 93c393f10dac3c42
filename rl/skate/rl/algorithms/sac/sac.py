"""Soft actor-critic, with a temperature that is learned.

Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications": the losses of equations 5, 9 and 18. Each
reaches only its own weights, so one backward pass over their sum serves all three.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from skate.rl._distributions import SquashedGaussian
from skate.rl._learner import Tensors
from skate.rl._networks import Builder
from skate.rl._options import (
    AMOUNT,
    DICT,
    FLAG,
    FRACTION,
    POSITIVE,
    Schedule,
    number,
    one_of,
    only,
    option,
    schedule,
    whole,
)
from skate.rl.algorithms._off_policy import OffPolicyAlgorithm, OffPolicyConfig, OffPolicyLearner
from skate.rl.core.rl_module import RLModule

__all__ = ["SAC", "SACConfig"]


class SACConfig(OffPolicyConfig):
    _ALGORITHM = "SAC"

    lr: Schedule = only(None, "SAC has actor_lr, critic_lr and alpha_lr.")
    actor_lr: Schedule = option(3e-5, schedule(AMOUNT))
    critic_lr: Schedule = option(3e-4, schedule(AMOUNT))
    alpha_lr: Schedule = option(3e-4, schedule(AMOUNT))
    train_batch_size: int = option(256, whole(1))
    num_steps_sampled_before_learning_starts: int = option(1500, whole(0))
    min_sample_timesteps_per_iteration: int = option(100, whole(0))
    replay_buffer_config: dict[str, Any] = option({"type": "PrioritizedEpisodeReplayBuffer", "capacity": 10**6}, DICT)
    target_network_update_freq: int = option(0, whole(0))
    tau: float = option(0.005, FRACTION)
    twin_q: bool = option(True, FLAG)
    initial_alpha: float = option(1.0, POSITIVE)
    target_entropy: Any = option("auto", number("a number", math.isfinite) | one_of("auto"))
    normalize_actions: bool = only(True, "SAC always acts between -1 and 1, and its actions are rescaled.")

    def _model(self) -> dict[str, Any]:
        model = super()._model()
        if model["free_log_std"]:
            raise ValueError("Skate does not support free_log_std for SAC, whose spread depends on the state.")
        return model | {"twin_q": self.twin_q}


class Critic(nn.Module):  # type: ignore[misc]
    def __init__(self, builder: Builder, action_width: int) -> None:
        super().__init__()
        trunk, width = builder.trunk()
        hidden, width = builder.hidden_layers("fcnet", width + action_width)
        self.trunk, self.layers = nn.Sequential(*trunk), nn.Sequential(*hidden, *builder.head(width, 1))

    def forward(self, features: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([self.trunk(features), actions], 1)).squeeze(1)


class Critics(nn.ModuleList):  # type: ignore[misc]
    def forward(self, features: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return torch.stack([critic(features, actions) for critic in self])


class SACModule(RLModule):
    def _build(self, builder: Builder) -> None:
        if not (self.actions.is_continuous and self.action_space.is_bounded()):
            raise ValueError(f"SAC needs a Box of actions with finite bounds, not {self.action_space}. Use PPO or DQN.")
        encoder, width = builder.encoder()
        self.actor = nn.Sequential(*encoder, *builder.head(width, self.actions.output_count))
        count = 2 if self.model_config["twin_q"] else 1
        self.critics = Critics(Critic(builder, self.actions.output_count // 2) for _ in range(count))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.actor(features)

    def distribution(self, outputs: torch.Tensor) -> SquashedGaussian:
        return SquashedGaussian(outputs)


class SACLearner(OffPolicyLearner):
    def followed(self) -> nn.Module:
        return self.module.critics

    def set_up(self) -> None:
        super().set_up()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(self.config.initial_alpha)))
        wanted = self.config.target_entropy
        self._target_entropy = -math.prod(self.module.action_space.shape) if wanted == "auto" else wanted
        self._critic_weights = [each for each in self.module.critics.parameters() if each.requires_grad]

    def parameter_groups(self) -> list[tuple[Iterable[nn.Parameter], Schedule]]:
        config = self.config
        return [
            (self.module.actor.parameters(), config.actor_lr),
            (self._critic_weights, config.critic_lr),
            ([self.log_alpha], config.alpha_lr),
        ]

    def loss(self, batch: Tensors) -> tuple[torch.Tensor, Tensors]:
        module, generator, alpha = self.module, self.generator(), self.log_alpha.detach().exp()
        with torch.no_grad():
            following = module.features(batch["next_obs"])
            actions, logp = SquashedGaussian(module.actor(following)).sample_with_logp(generator)
            soft_values = self.target(following, actions).amin(0) - alpha * logp
            targets = batch["rewards"] + batch["discounts"] * soft_values

        features = module.features(batch["obs"])
        errors = module.critics(features, batch["actions"]) - targets
        critic_loss = 0.5 * (batch["weights"] * errors.square()).mean(1).sum()

        actions, logp = SquashedGaussian(module.actor(features)).sample_with_logp(generator)
        q = self._judge(features, actions)
        actor_loss = (alpha * logp - q).mean()

        entropy = -logp.detach().mean()
        alpha_loss = self.log_alpha * (entropy - self._target_entropy)

        return critic_loss + actor_loss + alpha_loss, {
            "qf_loss": critic_loss,
            "policy_loss": actor_loss,
            "alpha_loss": alpha_loss,
            "alpha_value": alpha,
            "entropy": entropy,
            "qf_mean": q.detach().mean(),
            "td_errors": errors.detach().abs().mean(0),
        }

    def _judge(self, features: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """The lower of the critics' values, with gradients for the actions and none for the critics."""
        try:
            for weights in self._critic_weights:
                weights.requires_grad_(False)
            return self.module.critics(features, actions).amin(0)
        finally:
            for weights in self._critic_weights:
                weights.requires_grad_(True)


class SAC(OffPolicyAlgorithm):
    _config_class, _module_class, _learner_class = SACConfig, SACModule, SACLearner
