"""Proximal policy optimisation.

Schulman et al. (2017), "Proximal Policy Optimization Algorithms": the clipped objective of equations 7 and 9, with the
adaptive KL penalty of equation 8, and the generalised advantage estimate of equations 11 and 12.
"""

from __future__ import annotations

import math

import torch
from torch.nn import functional

from skate.rl._learner import Learner, Tensors
from skate.rl._options import AMOUNT, FLAG, FRACTION, NONE, POSITIVE, Schedule, only, option, schedule, whole
from skate.rl._runner import side_by_side
from skate.rl.algorithms._actor_critic import ActorCritic, ends, following_values, sum_backwards
from skate.rl.algorithms.algorithm import Algorithm
from skate.rl.algorithms.algorithm_config import AlgorithmConfig

__all__ = ["PPO", "PPOConfig"]


class PPOConfig(AlgorithmConfig):
    _ALGORITHM = "PPO"

    num_env_runners: int = option(2, whole(0))
    lr: Schedule = option(5e-5, schedule(AMOUNT))
    train_batch_size: int = option(4000, whole(1))
    minibatch_size: int | None = option(128, whole(1) | NONE)
    num_epochs: int = option(30, whole(1))
    lambda_: float = option(1.0, FRACTION)
    clip_param: float = option(0.3, POSITIVE)
    vf_clip_param: float = option(10.0, POSITIVE)
    vf_loss_coeff: float = option(1.0, AMOUNT)
    entropy_coeff: Schedule = option(0.0, schedule(AMOUNT))
    use_kl_loss: bool = option(True, FLAG)
    kl_coeff: float = option(0.2, AMOUNT)
    kl_target: float = option(0.01, POSITIVE)
    use_gae: bool = only(True, "Set lambda_=1 for plain discounted returns.")
    use_critic: bool = only(True, "Leave it out.")
    shuffle_batch_per_epoch: bool = only(True, "Leave it out.")


def generalized_advantages(
    batch: Tensors, values: torch.Tensor, next_values: torch.Tensor, gamma: float, lambda_: float
) -> torch.Tensor:
    deltas = batch["rewards"] + gamma * next_values - values
    return sum_backwards(deltas, gamma * lambda_ * ~ends(batch))


class PPOLearner(Learner):
    def set_up(self) -> None:
        self.register_buffer("kl_scale", torch.ones(()))  # of the config's kl_coeff, which Tune may change

    def learn(self, batch: Tensors) -> Tensors:
        config, rows = self.config, self._rows(batch)
        # Ranks may differ by a few rows, but must all take the same number of steps.
        rows_per_rank = config.total_train_batch_size // max(config.num_learners, 1)
        minibatch_count = max(rows_per_rank // (config.minibatch_size or rows_per_rank), 1)
        generator = self.generator()
        for _ in range(config.num_epochs):
            order = torch.randperm(len(rows["obs"]), generator=generator).to(self.module.device)
            columns = (values.index_select(0, order).tensor_split(minibatch_count) for values in rows.values())
            reports = [self.descend(dict(zip(rows, parts, strict=True))) for parts in zip(*columns, strict=True)]
        report = {name: torch.stack([each[name] for each in reports]).mean() for name in reports[0]}

        kl = self.mean_over_ranks(report["mean_kl_loss"])
        if kl > 1.5 * config.kl_target:
            self.kl_scale.mul_(2).clamp_(max=1e4)
        elif kl < config.kl_target / 1.5:
            self.kl_scale.div_(2).clamp_(min=1e-4)
        unexplained = (rows["targets"] - rows["values"]).var(correction=0) / (rows["targets"].var(correction=0) + 1e-8)
        return report | {"curr_kl_coeff": config.kl_coeff * self.kl_scale, "vf_explained_var": 1 - unexplained}

    def _rows(self, batch: Tensors) -> Tensors:
        """A row for each step, with what the loss needs to know of the policy that took it."""
        config, module = self.config, self.module
        rows = {name: batch[name].flatten(0, 1) for name in ("obs", "actions", "outputs")}
        with torch.no_grad():
            values = module.values(rows["obs"]).view_as(batch["rewards"])
            next_values = following_values(module, batch, values)
        advantages = generalized_advantages(batch, values, next_values, config.gamma, config.lambda_).flatten()
        centred = advantages - self.mean_over_ranks(advantages.mean())
        return rows | {
            "logp": module.distribution(rows["outputs"]).logp(rows["actions"]),
            "advantages": centred / (self.mean_over_ranks(centred.square().mean()).sqrt() + 1e-8),
            "values": values.flatten(),
            "targets": values.flatten() + advantages,
        }

    def loss(self, batch: Tensors) -> tuple[torch.Tensor, Tensors]:
        config = self.config
        outputs, values = self.module.outputs_and_values(batch["obs"])
        policy = self.module.distribution(outputs)

        ratios = (policy.logp(batch["actions"]) - batch["logp"]).exp()
        clipped = ratios.clamp(1 - config.clip_param, 1 + config.clip_param)
        policy_loss = -torch.minimum(ratios * batch["advantages"], clipped * batch["advantages"]).mean()

        # The squared error, whose slope stops growing at vf_clip_param. A cap on the error itself would leave the
        # states that are furthest off with no gradient at all.
        limit = math.sqrt(min(config.vf_clip_param, 1e30))
        vf_loss = 2 * functional.huber_loss(values, batch["targets"], delta=limit)

        kl = self.module.distribution(batch["outputs"]).kl(policy).mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + config.vf_loss_coeff * vf_loss
        if config.use_kl_loss and config.kl_coeff:
            loss = loss + config.kl_coeff * self.kl_scale * kl
        if entropy_coeff := self.now(config.entropy_coeff):
            loss = loss - entropy_coeff * entropy
        return loss, {"policy_loss": policy_loss, "vf_loss": vf_loss, "mean_kl_loss": kl, "entropy": entropy}


class PPO(Algorithm):
    _config_class, _module_class, _learner_class = PPOConfig, ActorCritic, PPOLearner

    def training_step(self) -> None:
        steps = math.ceil(self.config.total_train_batch_size / self._env_count)
        length = steps if self.config.rollout_fragment_length == "auto" else self.config.rollout_fragment_length
        rounds = [self._sample(length) for _ in range(math.ceil(steps / length))]
        self._learn(side_by_side([sample for samples in rounds for sample in samples]))
