"""The ways to name an environment, and what is said about a faulty one."""

import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rl import toys
from skate import tune
from skate.rl import EnvError, MultiAgentEnv


def test_ids_classes_creators_and_import_paths_all_work(build):
    tune.register_env("five-steps", lambda config: gymnasium.make("Pendulum-v1", max_episode_steps=config["steps"]))
    for env, config in [
        ("Pendulum-v1", {"max_episode_steps": 5}),
        ("gymnasium.envs:Pendulum-v1", {"max_episode_steps": 5}),
        ("five-steps", {"steps": 5}),
        (toys.Clock, {}),
        ("rl.toys:Clock", {}),
        ("rl.toys.Clock", {}),
    ]:
        assert build("PPO", env, env_config=config).train()["episode_len_mean"] == 5


def test_each_copy_knows_its_place_and_is_closed(build):
    closed = []

    class Closing(toys.Clock):
        def close(self):
            closed.append((self.context.vector_index, self.context["name"]))

    algorithm = build("PPO", Closing, env_config={"name": "x"}, num_envs_per_env_runner=2)
    algorithm.stop()
    assert sorted(closed) == [(0, "x"), (1, "x")]
    with pytest.raises(RuntimeError, match="has been stopped"):
        algorithm.train()


@pytest.mark.parametrize(("truncates", "worth"), [(False, 1), (True, 2)])
def test_an_environment_of_the_older_gym_works(build, truncates, worth):
    seeds = []

    class Old:
        observation_space = type("Box", (SimpleNamespace,), {})(
            low=np.zeros(1), high=np.ones(1), shape=(1,), dtype=np.dtype("f")
        )
        action_space = type("Discrete", (SimpleNamespace,), {})(n=2)

        def seed(self, seed):
            seeds.append(seed)

        def reset(self):
            return [1]

        def step(self, action):
            return [1], 1, True, {"TimeLimit.truncated": truncates}

    toys.train(algorithm := build("PPO", Old, gamma=0.5), 15)
    assert algorithm.get_module().compute_values({"obs": np.ones((1, 1))}).item() == pytest.approx(worth, abs=0.1)
    assert len(set(seeds)) == 4


def fails():
    raise KeyError("gear")


FINE = np.zeros(2, np.float32)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (fails, r"raised KeyError\('gear'\) in step\([01]\)"),
        (
            lambda: (np.array([0, np.nan]), 1, False, False, {}),
            r"returned array\(\[ 0., nan\]\) from step\(\): .* holds nan",
        ),
        (lambda: (np.array([0, np.inf]), 1, True, False, {}), "holds inf"),
        (
            lambda: (np.zeros(3), 1, False, False, {}),
            r"array\(\[0., 0., 0.\]\) .* shape \(3,\), but its space has \(2,\)",
        ),
        (lambda: (7.0, 1, False, False, {}), r"returned 7.0 from step\(\): observation has the shape \(\)"),
        (lambda: (None, 1, False, False, {}), "returned None .* must hold numbers"),
        (lambda: (FINE, math.nan, False, False, {}), "returned the reward nan"),
        (lambda: (FINE, None, False, False, {}), r"returned \(array.*None.* one number as the reward"),
        (lambda: (FINE, np.ones(2), False, False, {}), "one number as the reward"),
        (lambda: (FINE, 1, False), r"and not \(observation, reward, terminated, truncated, info\)"),
    ],
)
def test_a_faulty_step_names_the_environment_and_the_value(build, result, message):
    def on_step(env):
        return result() if (env.context.vector_index, env.steps) == (2, 3) else None

    algorithm = build("PPO", toys.Clock, env_config={"on_step": on_step})
    with pytest.raises(EnvError, match=rf"The environment Clock \(copy 2 in the algorithm's process\).*{message}"):
        algorithm.train()
    assert algorithm.train()["episode_len_mean"] == 5  # with new episodes


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Discrete(3), 3, r"returned 3 from reset\(\): observation is not in its space, Discrete\(3\)"),
        (spaces.Discrete(3), 0.5, "is not in its space"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, r"observation\['a'\] is missing"),
        (spaces.Tuple([spaces.Discrete(2), toys.unit_box(1)]), (0, [np.nan]), r"observation\[1\] holds nan"),
    ],
)
def test_a_faulty_reset_names_the_part(build, space, observation, message):
    with pytest.raises(EnvError, match=f"Quiz.*{message}"):
        build("PPO", **toys.quiz(space, [observation])).train()


class Players(MultiAgentEnv):
    pass


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        ("CartPol-v1", ValueError, "no environment 'CartPol-v1'.*Did you mean: `CartPole`"),
        ("nowhere:Env", ValueError, "No module named 'nowhere'"),
        (fails, EnvError, r"fails .* raised KeyError\('gear'\) as it was made"),
        (lambda: None, EnvError, "is None, which has no observation_space"),
        (lambda: gymnasium.make_vec("CartPole-v1"), EnvError, "is a vector already"),
        (Players, NotImplementedError, "Players is a MultiAgentEnv. Skate does not support multi-agent"),
    ],
)
def test_what_is_no_environment_is_refused_at_once(build, env, error, message):
    with pytest.raises(error, match=message):
        build("PPO", env)


def test_clipped_rewards_are_learned_from_but_true_returns_are_reported(build):
    env_config = {"on_step": lambda env: (FINE, -8.0, True, False, {})}
    for limit, clipped in (True, -1), (2.0, -2):
        algorithm = build("DQN", toys.Clock, env_config=env_config, clip_rewards=limit)
        assert algorithm.train()["episode_reward_mean"] == -8
        assert algorithm.local_replay_buffer.sample(1, 1, 1, np.random.default_rng())[1]["rewards"] == clipped


def test_divergence_is_reported(build):
    algorithm = build("IMPALA", toys.Clock, env_config={"on_step": lambda env: (FINE, 1e30, False, False, {})})
    with pytest.raises(FloatingPointError, match=r"diverged.*scale the rewards"):
        algorithm.train()
