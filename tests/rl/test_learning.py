"""Each algorithm finds the values that are known to be right, and learns a real task."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl import toys


def values(algorithm, observations):
    module, batch = algorithm.get_module(), {"obs": torch.tensor(observations)}
    match type(algorithm).__name__:
        case "DQN":
            return module.forward_inference(batch)["qf_preds"].amax(1).tolist()
        case "SAC":
            return module.critics(batch["obs"], torch.zeros(len(observations), 1)).mean(0).tolist()
        case _:
            return module.compute_values(batch).tolist()


@pytest.mark.parametrize("name", toys.ALGORITHMS)
@pytest.mark.parametrize(
    ("truncates", "wrapper", "expected"),
    [
        (False, gymnasium.Wrapper, [0, 1]),
        (True, gymnasium.Wrapper, [1, 2]),
        (True, gymnasium.wrappers.Autoreset, [1, 2]),
    ],
)
def test_values_bootstrap_from_the_last_observation_on_truncation_only(build, name, truncates, wrapper, expected):
    """Bootstrapping from the next episode's first observation would give 0.5 and 1.5."""
    given = {"truncates": truncates, "continuous": name == "SAC"}
    options = {"SAC": {"initial_alpha": 1e-4, "alpha_lr": 0}, "IMPALA": {"min_sample_timesteps_per_iteration": 400}}
    algorithm = build(name, lambda: wrapper(toys.Fork(given)), gamma=0.5, **options.get(name, {}))
    toys.train(algorithm, 20 if name == "PPO" else 8)
    assert values(algorithm, [[0.0], [1.0]]) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "double_q": False,
            "dueling": False,
            "replay_buffer_config": {"type": "ReplayBuffer"},
            "td_error_loss_fn": "mse",
        },
        # Returns of several steps are biased by exploration, until its steps have left the buffer.
        {
            "n_step": 3,
            "rollout_fragment_length": 1,
            "epsilon": [(0, 1), (100, 1), (101, 0)],
            "tau": 0.5,
            "replay_buffer_config": {"capacity": 600},
        },
    ],
)
def test_dqn_finds_the_optimal_values(build, options):
    algorithm = build("DQN", toys.Chain, gamma=0.8, **options)
    toys.train(algorithm, 12)
    q = algorithm.get_module().forward_inference({"obs": torch.arange(3)})["qf_preds"].numpy()
    assert q[:, 1] == pytest.approx([0.64, 0.8, 1], abs=0.06)
    assert q[:, 0] == pytest.approx(0.1, abs=0.06)


@pytest.mark.parametrize("name", ["PPO", "IMPALA"])
def test_the_policy_passes_up_a_small_reward_for_a_later_one(build, name):
    algorithm = build(name, toys.Chain, gamma=0.8)
    toys.train(algorithm, 25)
    assert algorithm.get_module().compute_actions([0, 1, 2]).tolist() == [1, 1, 1]
    assert values(algorithm, [0, 1, 2]) == pytest.approx([0.64, 0.8, 1], abs=0.1)


def test_sac_settles_at_its_target_entropy(build):
    algorithm = build(
        "SAC", **toys.quiz(spaces.Discrete(1), [0], toys.unit_box(1), [0.3]), target_entropy=-0.5, alpha_lr=0.03
    )
    assert toys.train(algorithm, 20)["learners"]["default_policy"]["entropy"] == pytest.approx(-0.5, abs=0.15)


def test_ppos_penalty_adapts_to_the_divergence(build):
    assert build("PPO", kl_target=1e-9).train()["learners"]["default_policy"]["curr_kl_coeff"] == pytest.approx(0.4)
    assert build("PPO", kl_target=99).train()["learners"]["default_policy"]["curr_kl_coeff"] == pytest.approx(0.1)


WIDE = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"}


@pytest.mark.parametrize(
    ("name", "goal", "most_steps", "options"),
    [
        ("PPO", 300, 20_000, {"train_batch_size": 512, "num_epochs": 5, "lambda_": 0.9, "lr": 3e-3}),
        ("IMPALA", 300, 80_000, {"train_batch_size": 256, "rollout_fragment_length": 32, "lr": 3e-3}),
        (
            "DQN",
            200,
            40_000,
            {"n_step": 3, "rollout_fragment_length": 1, "lr": 2e-3, "epsilon": [(0, 1), (4000, 0.05)]},
        ),
        (
            "SAC",
            -300,
            40_000,
            {"train_batch_size": 128, "tau": 0.02, "actor_lr": 3e-3, "critic_lr": 3e-3, "gamma": 0.97},
        ),
    ],
)
def test_it_learns_a_classic_task(build, name, goal, most_steps, options):
    """Random actions get about 22 in CartPole, and -1,200 in Pendulum."""
    memory = {"replay_buffer_config": {"capacity": most_steps}} if name in ("DQN", "SAC") else {}
    algorithm = build(
        name, model=WIDE, num_envs_per_env_runner=8, min_sample_timesteps_per_iteration=2000, **options | memory
    )
    returns = [-np.inf]
    while returns[-1] < goal:
        assert algorithm.train()["timesteps_total"] < most_steps, returns
        returns.append(algorithm.evaluate()["env_runners"]["episode_return_mean"])
