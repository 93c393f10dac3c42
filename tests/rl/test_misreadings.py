"""What would train or act wrongly without a word is refused, or done right."""

import numpy as np
import pytest
from gymnasium import spaces

from rl import toys
from skate import tune
from skate.rl import DQN
from skate.rl.env import EnvError


def test_an_action_mask_is_refused_by_name_but_a_saved_policy_still_loads(build, tmp_path):
    space = spaces.Dict({"observations": spaces.Discrete(2), "action_mask": spaces.MultiBinary(2)})
    algorithm = build("PPO", **toys.quiz(space, [{"observations": 0, "action_mask": np.ones(2, np.int8)}]))
    with pytest.raises(NotImplementedError, match="does not support action masks"):
        algorithm.train()
    algorithm.restore(algorithm.save(tmp_path))
    assert algorithm.evaluate()["env_runners"]["num_episodes"] == 10


@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_pixels_that_bytes_cannot_hold_are_refused(build, shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    assert build("PPO", **toys.quiz(space, [np.full(shape, 255.0)])).evaluate()["env_runners"]["num_episodes"] == 10
    for value in (0.5, 256):
        with pytest.raises(EnvError, match="its space of uint8 cannot"):
            build("PPO", **toys.quiz(space, [np.full(shape, value)])).train()


@pytest.mark.parametrize("other", [{"normalize_actions": False}, {"model": {"fcnet_activation": "relu"}}])
def test_a_policy_is_not_restored_or_evaluated_as_another(build, tmp_path, other):
    build("PPO", "Pendulum-v1").save(tmp_path)
    with pytest.raises(ValueError, match=r"trained with (normalize_actions=True|fcnet_activation='tanh')"):
        build("PPO", "Pendulum-v1", **other).restore(tmp_path)
    with pytest.raises(ValueError, match="evaluation_config cannot change"):
        build("PPO", "Pendulum-v1", evaluation_config=other)
    build("PPO", "Pendulum-v1", model={"conv_activation": "elu", "head_fcnet_activation": "elu"}).restore(tmp_path)


def test_a_trials_checkpoint_has_its_replay_buffer(start, build, tmp_path):
    start()
    run = tune.RunConfig(storage_path=tmp_path, stop={"training_iteration": 1}, verbose=0)
    (result,) = tune.Tuner("DQN", param_space=toys.config("DQN"), run_config=run).fit()
    with DQN.from_checkpoint(result.checkpoint) as algorithm:
        assert len(algorithm.local_replay_buffer) == 128
