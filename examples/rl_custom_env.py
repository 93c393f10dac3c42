"""PPO in an environment of your own, on two env runners: find a gem in a room, wherever both are put."""

import gymnasium
import numpy as np
from gymnasium import spaces

from skate.rl import PPOConfig

MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Room(gymnasium.Env):
    """Each step costs 0.1, and the gem is worth 1."""

    def __init__(self, config):
        self.size = config.get("size", 5)
        place = spaces.Box(0, self.size - 1, (2,), np.int64)
        self.observation_space = spaces.Dict(agent=place, gem=place)
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.agent, self.gem = np.column_stack(np.divmod(cells, self.size))
        self.steps = 0
        return {"agent": self.agent, "gem": self.gem}, {}

    def step(self, action):
        self.agent = (self.agent + MOVES[action]).clip(0, self.size - 1)
        self.steps += 1
        found = bool((self.agent == self.gem).all())
        # Running out of time truncates the episode. Only reaching its true end terminates it.
        return {"agent": self.agent, "gem": self.gem}, 1.0 if found else -0.1, found, self.steps == 4 * self.size, {}


config = (
    PPOConfig()
    .environment(Room, env_config={"size": 5})
    .env_runners(num_env_runners=2, num_envs_per_env_runner=8, observation_filter="MeanStdFilter")
    .training(lr=3e-3, train_batch_size=1024, minibatch_size=256, num_epochs=5, lambda_=0.9, gamma=0.95)
    .rl_module(model_config={"fcnet_hiddens": [64, 64]})
    .debugging(seed=0)
)

if __name__ == "__main__":
    with config.build_algo() as algorithm:
        for _ in range(15):
            result = algorithm.train()
            steps, length = result["num_env_steps_sampled_lifetime"], result["env_runners"]["episode_len_mean"]
            print(f"After {steps:6,} steps, an episode takes {length:4.1f}")

    room, shortest = Room({}), 0
    for seed in range(100):
        observation, _ = room.reset(seed=seed)
        for _ in range(np.abs(room.agent - room.gem).sum()):
            observation, _, found, _, _ = room.step(algorithm.compute_single_action(observation, explore=False))
        shortest += found
    print(f"It takes a shortest path in {shortest} of 100 rooms.")
