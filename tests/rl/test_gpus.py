"""The paths that need a real GPU. One is enough."""

import pytest

from rl import toys
from skate import tune
from skate.rl import PPO, Algorithm

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_gpu")]


@pytest.mark.parametrize("name", toys.ALGORITHMS)
@pytest.mark.parametrize("runners", [0, 1])
def test_the_learner_runs_on_a_gpu_and_is_restored_without_one(build, tmp_path, name, runners):
    toys.train(algorithm := build(name, num_gpus=1, num_env_runners=runners, observation_filter="MeanStdFilter"), 2)
    assert algorithm.get_module().device.type == "cuda"
    assert algorithm.compute_single_action(algorithm.get_module().observation_space.sample()) is not None
    with Algorithm.from_checkpoint(algorithm.save(tmp_path), num_gpus=0) as on_cpu:
        assert (toys.weights(on_cpu) == toys.weights(algorithm)).all()
        on_cpu.train()


@pytest.mark.parametrize("name", toys.ALGORITHMS)
@pytest.mark.parametrize(("learners", "share"), [(1, 0.5), (2, 0.25)])
def test_runners_and_learners_share_a_gpu(build, name, learners, share):
    gpus = {"num_gpus_per_env_runner": 0.25, "num_gpus_per_learner": share}
    algorithm = build(name, num_env_runners=2, num_learners=learners, **gpus)
    before = toys.weights(algorithm)
    toys.train(algorithm, 2)
    assert algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.module.device.type) == ["cuda"] * 2
    assert (toys.weights(algorithm) != before).any()


@pytest.mark.parametrize("options", [{"num_gpus": 0.5}, {"num_learners": 1, "num_gpus_per_learner": 1}])
def test_trials_learn_on_a_gpu(tmp_path, options):
    run = tune.RunConfig(storage_path=tmp_path, stop={"training_iteration": 2}, verbose=0)
    space = toys.config("PPO", lr=tune.grid_search([0.01, 0.02]), **options)
    grid = tune.Tuner(PPO, param_space=space, run_config=run).fit()
    assert [result.metrics["timesteps_total"] for result in grid] == [256] * 2
