"""Several learners, which average their gradients."""

import os
import signal

import pytest
import torch
from torch import nn

from rl import toys
from skate.rl import Algorithm
from support import is_gone, until

pytestmark = pytest.mark.usefixtures("shared")


def noting(folder, fail=lambda: None):
    """A network that leaves the id of each process that trains it."""

    class Noting(nn.Linear):
        def forward(self, observations):
            if self.training:
                (folder / f"pid {os.getpid()}").touch()
                fail()
            return super().forward(observations)

    torch.manual_seed(0)
    return Noting(4, 8)


def learners(folder):
    return [int(file.name.split()[1]) for file in folder.glob("pid *")]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("IMPALA", {}),
        ("DQN", {"min_sample_timesteps_per_iteration": 32}),
        ("PPO", {"minibatch_size": None}),
    ],
)
def test_two_learners_take_the_steps_of_one_with_the_whole_batch(build, name, options):
    alone, shared = (build(name, num_learners=count, adam_epsilon=1e-4, **options) for count in (0, 2))
    before = toys.weights(alone)
    first, second = (toys.train(each, 2)["learners"] for each in (alone, shared))
    assert toys.weights(shared) == pytest.approx(toys.weights(alone), abs=1e-4)
    assert toys.weights(shared) != pytest.approx(before, abs=1e-2)
    assert first["__all_modules__"] == second["__all_modules__"]
    assert first["default_policy"]["total_loss"] == pytest.approx(second["default_policy"]["total_loss"], abs=1e-3)


def test_what_several_learners_trained_goes_on_with_one(build, tmp_path):
    options = {"train_batch_size_per_learner": 16, "min_sample_timesteps_per_iteration": 40}
    algorithm = build("SAC", num_learners=2, num_env_runners=1, **options)
    assert algorithm.train()["num_env_steps_trained_lifetime"] == 3 * 32
    with Algorithm.from_checkpoint(algorithm.save(tmp_path), num_learners=0, num_env_runners=0) as alone:
        assert (toys.weights(alone) == toys.weights(algorithm)).all()
        assert alone._learner.get_state()["optimizer"][0]["step"] == 3
        assert alone.train()["training_iteration"] == 2


def test_a_dead_learner_costs_nothing(build, tmp_path, caplog):
    harmed = build("PPO", num_learners=2, network=noting(tmp_path))
    harmed.train()
    os.kill(learners(tmp_path)[0], signal.SIGKILL)
    harmed.train()
    assert "A learner was lost" in caplog.text
    toys.train(whole := build("PPO", num_learners=2, network=noting(tmp_path)), 2)
    assert (toys.weights(harmed) == toys.weights(whole)).all()
    harmed.stop(), whole.stop()
    assert len(learners(tmp_path)) == 6
    until(lambda: all(map(is_gone, learners(tmp_path))))


def test_a_learners_error_is_raised_as_itself(build, tmp_path):
    algorithm = build("PPO", num_learners=2, network=noting(tmp_path, lambda: {}["gear"]))
    with pytest.raises(KeyError, match="gear"):
        algorithm.train()
    until(lambda: all(map(is_gone, learners(tmp_path))))
