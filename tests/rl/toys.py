"""Environments whose right answers are known, and configs that are quick to run."""

import gymnasium
import numpy as np
from gymnasium import spaces

import skate.rl

ALGORITHMS = ["PPO", "DQN", "SAC", "IMPALA"]

_OFF_POLICY = {
    "train_batch_size": 32,
    "num_steps_sampled_before_learning_starts": 32,
    "min_sample_timesteps_per_iteration": 128,
    "replay_buffer_config": {"capacity": 2000},
}
_QUICK = {
    "PPO": {"train_batch_size": 128, "minibatch_size": 64, "num_epochs": 3, "lr": 0.01},
    "IMPALA": {
        "train_batch_size": 32,
        "rollout_fragment_length": 8,
        "min_sample_timesteps_per_iteration": 128,
        "lr": 0.01,
    },
    "DQN": _OFF_POLICY | {"lr": 0.01, "target_network_update_freq": 32, "epsilon": [(0, 1), (500, 0.2)]},
    "SAC": _OFF_POLICY | {"actor_lr": 0.01, "critic_lr": 0.01, "alpha_lr": 0.01, "tau": 0.2},
}


def config(algorithm, env=None, **options):
    usual = {
        "env": env or ("Pendulum-v1" if algorithm == "SAC" else "CartPole-v1"),
        "num_env_runners": 0,
        "num_envs_per_env_runner": 4,
        "model": {"fcnet_hiddens": [16], "head_fcnet_hiddens": []},
        "min_time_s_per_iteration": 0,
        "seed": 0,
    }
    return getattr(skate.rl, f"{algorithm}Config")().update_from_dict(usual | _QUICK[algorithm]).training(**options)


def train(algorithm, iterations):
    return [algorithm.train() for _ in range(iterations)][-1]


def weights(algorithm):
    return np.concatenate([values.ravel() for values in algorithm.get_weights()["default_policy"].values()])


def unit_box(*shape):
    return spaces.Box(-1, 1, shape, np.float32)


class Fork(gymnasium.Env):
    """Each episode is one step. It starts in state 0 or 1, ends in state 1, and pays the starting state's number.

    Only the flag that ends it says whether state 1 is worth anything afterwards. It reuses its observation's array.
    """

    observation_space = unit_box(1)

    def __init__(self, config):
        self.action_space = unit_box(1) if config["continuous"] else spaces.Discrete(2)
        self._truncates, self._state = config["truncates"], np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state[0] = self.np_random.integers(2)
        return self._state, {}

    def step(self, action):
        reward, self._state[0] = float(self._state[0]), 1
        return self._state, reward, not self._truncates, self._truncates, {}


class Chain(gymnasium.Env):
    """Three states. Action 1 moves on, and pays 1 on leaving the last. Action 0 gives up for 0.1."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = 0
        return 0, {}

    def step(self, action):
        if action == 0 or self._state == 2:
            return self._state, 1.0 if action else 0.1, True, False, {}
        self._state += 1
        return self._state, 0.0, False, False, {}


class Quiz(gymnasium.Env):
    """Each episode is one step: it shows one of the `questions`, and pays for how near the action is to its answer."""

    def __init__(self, config):
        self.observation_space, self.action_space = config["observations"], config["actions"]
        self._questions, self._answers = config["questions"], config["answers"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._asked = self.np_random.integers(len(self._questions))
        return self._questions[self._asked], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        distance = np.abs(np.asarray(action, float) - self._answers[self._asked]).sum()
        return self._questions[self._asked], -float(distance), True, False, {}


def quiz(observations, questions, actions=None, answers=(0, 1)):
    actions = spaces.Discrete(2) if actions is None else actions
    given = {"observations": observations, "questions": questions, "actions": actions, "answers": answers}
    return {"env": Quiz, "env_config": given}


class Clock(gymnasium.Env):
    """It shows its runner's number, and the step. Episodes last five steps, each worth 1. `on_step` sees each first."""

    observation_space, action_space = spaces.Box(0, 9, (2,)), spaces.Discrete(2)

    def __init__(self, config):
        self.context, self.steps = config, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {"time": 0}

    def step(self, action):
        self._time += 1
        self.steps += 1
        instead = self.context.get("on_step", lambda env: None)(self)
        return instead or (self._observe(), 1.0, self._time == 5, False, {"time": self._time})

    def _observe(self):
        return np.array([self.context.worker_index, self._time], np.float32)
