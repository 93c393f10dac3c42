"""Env runners as actors: their random streams, their weights, their errors and their deaths."""

import gc
import os
import random
import signal
import time

import gymnasium
import numpy as np
import pytest
import torch

import skate
from rl import toys
from skate import tune
from skate.rl import EnvError
from support import is_gone, until

pytestmark = pytest.mark.usefixtures("shared")


def pids(algorithm):
    return algorithm.env_runner_group.foreach_env_runner(lambda runner: os.getpid())


def clock(on_step, **options):
    return {"env": toys.Clock, "env_config": {"on_step": on_step}, "num_env_runners": 2, **options}


def test_runners_are_processes_that_know_their_place_and_end_with_the_algorithm(build, tmp_path):
    class Closing(toys.Clock):
        def close(self):
            (tmp_path / f"closed {self.context.worker_index} {self.context.vector_index}").touch()

    tune.register_env("closing", Closing)
    algorithm = build("PPO", "closing", num_env_runners=2, num_envs_per_env_runner=2, train_batch_size=100)
    result = algorithm.train()
    assert (result["timesteps_total"], result["episodes_total"]) == (100, 20)
    copies = algorithm.env_runner_group.foreach_env(lambda env: (env.steps, env.context.num_workers))
    assert copies == [[(25, 2)] * 2] * 2
    runners = pids(algorithm)
    assert len({os.getpid(), *runners}) == 3
    assert skate.available_resources()["CPU"] == 2
    algorithm.stop()
    assert len(list(tmp_path.glob("closed [12] [01]"))) == 4
    until(lambda: all(map(is_gone, runners)))


def test_runners_end_when_the_algorithm_is_dropped():
    algorithm = toys.config("IMPALA", num_env_runners=1).build_algo()
    algorithm.train()
    [runner] = pids(algorithm)
    del algorithm
    gc.collect()
    until(lambda: is_gone(runner))


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_one_seed_gives_one_result_whichever_runner_is_faster(build, name):
    def weights(slow_runner):
        def create(context):
            env = gymnasium.make("Pendulum-v1" if name == "SAC" else "CartPole-v1")
            delay_s = 0.001 * (context.worker_index == slow_runner)
            return gymnasium.wrappers.TransformReward(env, lambda reward: time.sleep(delay_s) or reward)

        with build(name, create, num_env_runners=2, observation_filter="MeanStdFilter") as algorithm:
            toys.train(algorithm, 2)
            return toys.weights(algorithm)

    assert (weights(1) == weights(2)).all()


@pytest.mark.parametrize("seed", [0, None])
def test_no_random_stream_is_shared(build, seed):
    """Not even the global generators, which forked workers inherit, or those of a runner and its replacement."""

    def draws(runner):
        own = torch.rand(1, generator=runner._generator, dtype=float).item()
        envs = [env.np_random.random() for env in runner.env.envs]
        return [own, *envs, random.random(), np.random.random(), torch.rand(1, dtype=float).item()]

    algorithm = build("PPO", toys.Clock, seed=seed, num_env_runners=2, evaluation_num_env_runners=1)
    algorithm.train(), algorithm.evaluate()
    found = algorithm.env_runner_group.foreach_env_runner(draws)
    found += algorithm.eval_env_runner_group.foreach_env_runner(draws)
    os.kill(pids(algorithm)[0], signal.SIGKILL)
    algorithm.train()
    found += algorithm.env_runner_group.foreach_env_runner(draws)
    assert len(np.unique(found)) == 5 * 8


def test_weights_are_put_once_for_all_runners(build, monkeypatch):
    algorithm, put, sent = build("PPO", num_env_runners=3), skate.put, []
    algorithm.train()
    before = algorithm.get_weights()["default_policy"]
    monkeypatch.setattr(skate, "put", lambda value: sent.append(value) or put(value))
    algorithm.train()
    np.testing.assert_equal(sent, [before])
    np.testing.assert_equal(algorithm.env_runner_group.foreach_env_runner(lambda r: r.module.get_state()), [before] * 3)


def test_normalisation_is_merged_across_runners(build):
    algorithm = build("PPO", toys.Clock, num_env_runners=2, train_batch_size=80, observation_filter="MeanStdFilter")
    toys.train(algorithm, 2)

    def moments(holder):
        normalizer = holder.module.features.normalizer
        return np.array([normalizer.mean.numpy(), normalizer.variance.numpy()])

    for found in algorithm.env_runner_group.foreach_env_runner(moments):
        assert found == pytest.approx(np.array([[1.5, 2], [0.25, 2]]))  # of 1 and 2, and of 0 to 4
    assert algorithm.get_module().features.normalizer.count == 160


def test_callbacks_metrics_and_evaluation_come_from_all_runners(build):
    def ended(env_runner, metrics_logger):
        metrics_logger.log_value("runners", env_runner.worker_index, reduce="sum")

    options = {"num_env_runners": 2, "evaluation_num_env_runners": 2, "evaluation_duration": 3, "train_batch_size": 40}
    algorithm = build("PPO", toys.Clock, callback_functions={"on_episode_end": ended}, **options)
    assert algorithm.train()["env_runners"]["runners"] == 4 * 1 + 4 * 2
    assert algorithm.evaluate()["env_runners"]["runners"] == 2 * 1 + 2


def test_impala_learns_while_a_runner_is_stuck(build, tmp_path):
    def on_step(env):
        until(lambda: env.context.worker_index == 1 or (tmp_path / "go").exists(), 60)

    algorithm = build("IMPALA", **clock(on_step))
    result = toys.train(algorithm, 3)
    assert result["num_env_steps_trained_lifetime"] == 384
    assert result["learners"]["default_policy"]["mean_broadcasts_behind"] > 0
    (tmp_path / "go").touch()


def test_impalas_runners_go_on_while_the_learner_does_not(build, tmp_path):
    def on_step(env):
        (tmp_path / f"step {env.steps}").touch()

    options = clock(on_step, num_env_runners=1, num_envs_per_env_runner=1)
    assert build("IMPALA", **options).train()["timesteps_total"] == 128
    until((tmp_path / f"step {128 + 2 * 8}").exists)


@pytest.mark.parametrize("name", toys.ALGORITHMS)
def test_a_dead_runner_is_replaced_and_training_goes_on(build, name, caplog):
    told = []
    hooks = {"on_env_runners_recreated": lambda env_runner_indices: told.extend(env_runner_indices)}
    (algorithm := build(name, num_env_runners=2, callback_functions=hooks)).train()
    first, second = pids(algorithm)
    os.kill(second, signal.SIGKILL)
    result = until(lambda: (result := algorithm.train())["fault_tolerance"]["num_remote_worker_restarts"] and result)
    assert result["timesteps_total"] == 128 * result["training_iteration"]
    assert (told, pids(algorithm)[0]) == ([2], first) and pids(algorithm)[1] != second
    assert "Env runner 2 of" in caplog.text


@pytest.mark.parametrize(
    ("harm", "options"),
    [(lambda: os._exit(1), {}), (lambda: time.sleep(100), {"sample_timeout_s": 3})],
    ids=["exits", "hangs"],
)
def test_a_sample_that_is_cut_short_is_taken_again(build, tmp_path, harm, options):
    def on_step(env):
        if (env.context.worker_index, env.steps) == (1, 3) and not (tmp_path / "harmed").exists():
            (tmp_path / "harmed").touch()
            harm()

    result = build("PPO", **clock(on_step, **options)).train()
    assert (result["timesteps_total"], result["episode_len_mean"]) == (128, 5)
    assert result["fault_tolerance"]["num_remote_worker_restarts"] >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "lost 4 times in a row"), ({"restart_failed_env_runners": False}, "allows no restart")],
)
def test_an_environment_that_always_kills_its_runner_ends_training(build, options, message):
    algorithm = build("PPO", **clock(lambda env: os._exit(1), num_env_runners=1, **options))
    with pytest.raises(EnvError, match=f"Env runner 1 of Clock .*{message}"):
        algorithm.train()


@pytest.mark.parametrize("name", ["PPO", "IMPALA"])
@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: ([0, np.nan], 0, False, False, {}), r"returned \[0, nan\]")],
)
def test_a_runners_error_names_the_environment_and_the_value(build, name, result, message):
    algorithm = build(name, **clock(lambda env: result() if env.context.worker_index == 2 else None))
    with pytest.raises(EnvError, match=rf"The environment Clock \(copy 0 in env runner 2\) {message}"):
        until(lambda: not algorithm.train())


def test_an_environment_that_cannot_be_made_leaves_no_runner(build, tmp_path):
    def create(context):
        (tmp_path / str(os.getpid())).touch()
        raise OSError("no licence")

    with pytest.raises(EnvError, match=r"create .* raised OSError\('no licence'\) as it was made"):
        build("PPO", create, num_env_runners=2)
    until(lambda: all(is_gone(int(file.name)) for file in tmp_path.iterdir()))


def test_runners_that_cannot_all_fit_are_refused(build):
    with pytest.raises(ValueError, match="ask for 3 CPU in all, and the cluster has 2"):
        build("PPO", num_env_runners=3, num_cpus_per_env_runner=1)


def test_a_restored_run_has_its_runners_go_on_alike(build, tmp_path):
    (original := build("PPO", num_env_runners=2)).train()
    saved, weights = original.save(tmp_path), []
    for _ in range(2):
        original.restore(saved)
        original.train()
        weights.append(toys.weights(original))
    assert (weights[0] == weights[1]).all()
