"""SAC learns to steer a boat to a buoy, and its exported policy answers over HTTP. The replica needs only torch."""

import json
import tempfile
import urllib.request

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from skate import serve, tune
from skate.rl import SACConfig


class Boat(gymnasium.Env):
    """It sees how far it is from the buoy, and moves up to 2 metres a step. Each metre left costs 0.1."""

    observation_space = spaces.Box(-50, 50, (1,))
    action_space = spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-10, 10, 1)
        return self.offset, {}

    def step(self, action):
        self.offset = self.offset + action
        return self.offset, -0.1 * abs(self.offset[0]), False, False, {}


@serve.deployment
class Pilot:
    def __init__(self, path: str) -> None:
        self.policy = torch.export.load(path).module()

    async def __call__(self, request) -> list[float]:
        return self.policy(torch.tensor([await request.json()], dtype=torch.float32))[0].tolist()


tune.register_env("boat", lambda config: gymnasium.wrappers.TimeLimit(Boat(), config["steps"]))
config = (
    SACConfig()
    .environment("boat", env_config={"steps": 15})
    .env_runners(num_envs_per_env_runner=4, observation_filter="MeanStdFilter")
    .training(actor_lr=3e-3, critic_lr=3e-3, initial_alpha=0.02, gamma=0.8, tau=0.05, train_batch_size=128)
    .training(num_steps_sampled_before_learning_starts=200)
    .rl_module(model_config={"fcnet_hiddens": [32, 32], "fcnet_activation": "relu"})
    .debugging(seed=0)
)

if __name__ == "__main__":
    with config.build_algo() as algorithm, tempfile.TemporaryDirectory() as folder:
        for _ in range(25):
            algorithm.train()
        serve.run(Pilot.bind(algorithm.export_policy_model(folder)), port=0)

        boat = Boat()
        offset, _ = boat.reset(seed=4)
        for _ in range(8):
            with urllib.request.urlopen(serve.get_url(), json.dumps(offset.tolist()).encode()) as reply:
                action = np.array(json.load(reply))
            print(f"{offset[0]:5.1f} m from the buoy, it moves {action[0]:4.1f} m")
            offset, *_ = boat.step(action)
        print(f"It ends {abs(offset[0]):.1f} m from the buoy.")
        serve.shutdown()
