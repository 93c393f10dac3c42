"""IMPALA: runners go on sampling while the learner learns, and V-trace corrects for their older weights.

Espeholt et al. (2018), "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner Architectures",
section 4.
"""

from __future__ import annotations

import statistics
from typing import Any

import torch

from skate.rl._learner import Learner, Tensors
from skate.rl._options import AMOUNT, NONE, POSITIVE, Schedule, one_of, only, option, schedule, whole
from skate.rl._runner import Sample, side_by_side
from skate.rl.algorithms._actor_critic import ActorCritic, ends, following_values, sum_backwards
from skate.rl.algorithms.algorithm import Algorithm
from skate.rl.algorithms.algorithm_config import AlgorithmConfig

__all__ = ["IMPALA", "IMPALAConfig"]

_FRAGMENT_LENGTH = 50


class IMPALAConfig(AlgorithmConfig):
    _ALGORITHM = "IMPALA"

    num_env_runners: int = option(2, whole(0))
    rollout_fragment_length: Any = option(_FRAGMENT_LENGTH, whole(1) | one_of("auto"))
    lr: Schedule = option(5e-4, schedule(AMOUNT))
    train_batch_size: int = option(500, whole(1))
    grad_clip: float | None = option(40.0, POSITIVE | NONE)
    min_time_s_per_iteration: float | None = option(10, AMOUNT | NONE)
    vtrace_clip_rho_threshold: float = option(1.0, POSITIVE)
    vtrace_clip_pg_rho_threshold: float = option(1.0, POSITIVE)
    vf_loss_coeff: float = option(0.5, AMOUNT)
    entropy_coeff: Schedule = option(0.01, schedule(AMOUNT))
    broadcast_interval: int = option(1, whole(1))
    vtrace: bool = only(True, "Leave it out.")
    num_epochs: int = only(1, "IMPALA learns from each step once. For more, use PPO.")


def vtrace(
    batch: Tensors,
    values: torch.Tensor,
    next_values: torch.Tensor,
    ratios: torch.Tensor,
    gamma: float,
    rho_limit: float,
    pg_rho_limit: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The value targets of equation 1, and the advantages that weight the policy's gradient."""
    discounts = gamma * ~ends(batch)  # of what follows within the episode
    errors = batch["rewards"] + gamma * next_values - values
    corrections = sum_backwards(ratios.clamp(max=rho_limit) * errors, discounts * ratios.clamp(max=1))
    next_corrections = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return values + corrections, ratios.clamp(max=pg_rho_limit) * (errors + discounts * next_corrections)


class IMPALALearner(Learner):
    def loss(self, batch: Tensors) -> tuple[torch.Tensor, Tensors]:
        config, module, shape = self.config, self.module, batch["rewards"].shape
        outputs, values = module.outputs_and_values(batch["obs"].flatten(0, 1))
        policy, values = module.distribution(outputs.unflatten(0, shape)), values.view(shape)
        logp = policy.logp(batch["actions"])

        with torch.no_grad():
            ratios = (logp - module.distribution(batch["outputs"]).logp(batch["actions"])).exp()
            limits = config.vtrace_clip_rho_threshold, config.vtrace_clip_pg_rho_threshold
            next_values = following_values(module, batch, values)
            targets, advantages = vtrace(batch, values, next_values, ratios, config.gamma, *limits)

        policy_loss = -(logp * advantages).mean()
        vf_loss = 0.5 * (values - targets).square().mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + config.vf_loss_coeff * vf_loss - self.now(config.entropy_coeff) * entropy
        return loss, {"policy_loss": policy_loss, "vf_loss": vf_loss, "entropy": entropy}


class IMPALA(Algorithm):
    _config_class, _module_class, _learner_class = IMPALAConfig, ActorCritic, IMPALALearner

    def _set_up(self) -> None:
        self._unpublished: int | None = None
        """The updates since the runners were last given weights."""

    def step(self) -> dict[str, Any]:
        self._unpublished = None  # the weights may have been set or restored
        return super().step()

    def training_step(self) -> None:
        config, runners = self.config, self.env_runner_group
        length = _FRAGMENT_LENGTH if config.rollout_fragment_length == "auto" else config.rollout_fragment_length
        samples: list[Sample] = []
        lags = []
        with self._timing("env_runner_sampling_timer"):
            if self._unpublished is None or self._unpublished >= config.broadcast_interval:
                runners.publish(self._module)
                self._unpublished = 0
            while sum(sample.steps for sample in samples) < config.total_train_batch_size:
                sample, lag = runners.next_sample(length)
                samples += self._count([sample])
                lags.append(lag)
        self._learn(side_by_side(samples), mean_broadcasts_behind=statistics.fmean(lags))
        self._unpublished += 1
