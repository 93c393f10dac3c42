"""Results, evaluation, callbacks and logs."""

import json
import math
import types

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl import toys
from skate.rl import EnvError, RLlibCallback
from skate.rl.algorithms.callbacks import DefaultCallbacks
from skate.rl.utils import metrics
from skate.rl.utils.metrics.metrics_logger import MetricsLogger
from skate.tune.logger import pretty_print


def test_a_result_has_the_new_keys_and_the_old(build):
    result = toys.train(build("PPO", toys.Clock, train_batch_size=100), 2)
    new = result[metrics.ENV_RUNNER_RESULTS]
    for place, name in (new, "return"), (new, "reward"), (result, "reward"):
        assert [place[f"episode_{name}_{how}"] for how in ("mean", "min", "max")] == [5, 5, 5]
    assert new[metrics.EPISODE_LEN_MEAN] == result["episode_len_mean"] == 5
    assert (new[metrics.NUM_EPISODES], result["episodes_total"], result["training_iteration"]) == (20, 40, 2)
    assert result[metrics.NUM_ENV_STEPS_SAMPLED_LIFETIME] == result["timesteps_total"] == 200
    assert result[metrics.LEARNER_RESULTS][metrics.ALL_MODULES][metrics.NUM_ENV_STEPS_TRAINED] == 100
    assert result[metrics.LEARNER_RESULTS]["default_policy"]["entropy"] == pytest.approx(math.log(2), abs=0.1)
    assert result["config"]["train_batch_size"] == 100 and result["timers"]["training_iteration"] > 0
    assert "episode_return_mean: 5.0" in pretty_print(result)
    assert json.loads(json.dumps(result | {"config": None}))["done"] is False


def test_means_cover_the_window_or_else_all_of_an_iteration(build):
    env_config = {"on_step": lambda env: (np.zeros(2), env.steps, True, False, {})}
    options = {"env_config": env_config, "train_batch_size": 10, "num_envs_per_env_runner": 1}
    for window, lowest in (15, 16), (4, 21):
        algorithm = build("PPO", toys.Clock, metrics_num_episodes_for_smoothing=window, **options)
        assert toys.train(algorithm, 3)["episode_reward_min"] == lowest
    assert math.isnan(build("PPO", "Pendulum-v1").train()["episode_reward_mean"])


@pytest.mark.parametrize(
    ("name", "options", "sampled", "trained"),
    [
        ("PPO", {"train_batch_size_per_learner": 50}, 52, 52),
        ("PPO", {"rollout_fragment_length": 10}, 160, 160),
        ("PPO", {"min_train_timesteps_per_iteration": 200}, 256, 256),
        ("DQN", {}, 128, 25 * 32),
        ("DQN", {"training_intensity": 2}, 128, 6 * 32),
        ("SAC", {"training_intensity": 16, "rollout_fragment_length": 16}, 128, 128 * 16),
    ],
)
def test_an_iteration_is_as_long_as_the_config_says(build, name, options, sampled, trained):
    result = build(name, **options).train()
    assert (result["timesteps_total"], result["num_env_steps_trained_lifetime"]) == (sampled, trained)


def test_the_learning_rate_follows_its_schedule(build):
    algorithm = build("PPO", lr=[(0, 0.01), (256, 0)])
    assert algorithm.train()["learners"]["default_policy"]["default_optimizer_learning_rate"] == pytest.approx(0.005)
    before = toys.weights(algorithm)
    algorithm.train()
    assert (toys.weights(algorithm) == before).all()


@pytest.mark.parametrize("how", ["global_norm", "norm", "value"])
def test_gradients_are_clipped(build, how):
    (algorithm := build("PPO", grad_clip=1e-3, grad_clip_by=how)).train()
    gradients = [each.grad.flatten() for each in algorithm.get_module().parameters()]
    sizes = {"global_norm": torch.cat(gradients).norm(), "norm": max(map(torch.norm, gradients))}
    assert sizes.get(how, torch.cat(gradients).abs().max()).item() == pytest.approx(1e-3, rel=1e-2)


@pytest.mark.parametrize("name", toys.ALGORITHMS)
def test_one_seed_gives_one_result_whatever_else_runs(build, name):
    threads = torch.get_num_threads()
    first, second, other = build(name), build(name, evaluation_interval=1, evaluation_duration=1), build(name, seed=1)
    for algorithm in (first, second, other) * 2:
        algorithm.train()
    assert (toys.weights(first) == toys.weights(second)).all()
    assert (toys.weights(first) != toys.weights(other)).any()
    assert (toys.weights(build(name, seed=None)) != toys.weights(build(name, seed=None))).any()
    assert torch.get_num_threads() == threads


def test_evaluation_plays_exactly_its_episodes_without_favouring_short_ones(build):
    env_config = {"on_step": lambda env: None if env.context.vector_index else (np.zeros(2), 0, True, False, {})}
    algorithm = build("PPO", toys.Clock, evaluation_config={"env_config": env_config}, num_envs_per_env_runner=2)
    for _ in range(2):
        result = algorithm.evaluate()
        assert (result["env_runners"]["num_episodes"], result["env_runners"]["episode_len_mean"]) == (10, 3)
    assert result["evaluation"]["episode_reward_mean"] == 2.5
    assert algorithm.train()["timesteps_total"] == 128


def test_evaluation_explores_only_on_request(build):
    def returns(**options):
        result = build("PPO", toys.Chain, evaluation_duration=50, **options).evaluate()
        return {result["episode_reward_min"], result["episode_reward_max"]}

    assert len(returns()) == 1
    assert returns(evaluation_config=toys.config("PPO").overrides(explore=True)) == {0.1, 1}


def test_evaluation_at_intervals_is_in_every_result(build):
    algorithm = build(
        "PPO", toys.Clock, evaluation_interval=2, evaluation_duration=42, evaluation_duration_unit="timesteps"
    )
    first, second, third = (algorithm.train()["evaluation"]["env_runners"] for _ in range(3))
    assert math.isnan(first["episode_return_mean"])
    assert (second["num_env_steps_sampled"], second["episode_return_mean"]) == (60, 5)  # three whole rounds
    assert third == second


def lasting(*lengths, on_step=lambda env: None):
    """An `env_config` in which copy `i` of all runners' has episodes of `lengths[i]` steps, each worth 1."""

    def step(env):
        on_step(env)
        length = lengths[max(env.context.worker_index - 1, 0) + env.context.vector_index]
        return np.zeros(2), 1, env._time == length, False, {}

    return {"on_step": step}


def test_an_evaluation_that_runs_out_of_time_counts_long_and_short_episodes_alike(build, monkeypatch, caplog):
    clock = [0]
    for module in ("_evaluation", "_runner"):
        monkeypatch.setattr(f"skate.rl.{module}.time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    env_config = lasting(10, 1000, on_step=lambda env: clock.append(clock.pop() + 1))  # a second for each step
    algorithm = build(
        "PPO", toys.Clock, env_config=env_config, num_envs_per_env_runner=2, evaluation_sample_timeout_s=600
    )
    found = algorithm.evaluate()["env_runners"]
    assert (found["episode_return_mean"], found["num_episodes"]) == (505, 2)
    assert "covered 2 of 10 episodes" in caplog.text


def test_an_evaluation_with_an_endless_episode_ends_and_gives_no_mean_of_the_others(build, caplog):
    def note(episode, metrics_logger):
        metrics_logger.log_value(("own", "length"), len(episode))

    config = toys.config("PPO", toys.Clock, env_config=lasting(1, None, 1, 1), evaluation_sample_timeout_s=0.2)
    with config.callbacks(on_episode_end=note).build_algo() as algorithm:
        found = algorithm.evaluate()["env_runners"]
    assert math.isnan(found["episode_return_mean"]) and math.isnan(found["own"]["length"])
    assert found["num_episodes"] == 3 and "1 had not ended" in caplog.text


@pytest.mark.parametrize(("lengths", "steps", "mean"), [((2, 100), 102, 51), ((None, None), 40, math.nan)])
def test_an_evaluation_in_timesteps_finishes_its_episodes_if_there_are_any(build, lengths, steps, mean):
    options = {"evaluation_duration": 40, "evaluation_duration_unit": "timesteps", "num_envs_per_env_runner": 2}
    found = build("PPO", toys.Clock, env_config=lasting(*lengths), **options).evaluate()["env_runners"]
    assert (found["num_env_steps_sampled"], found["episode_len_mean"]) == pytest.approx((steps, mean), nan_ok=True)


@pytest.mark.parametrize(("runners", "copies"), [(0, 2), (2, 1)])
def test_means_wait_for_the_long_episodes_that_began_with_the_short_ones(start, build, runners, copies):
    if runners:
        start()
    options = {"num_env_runners": runners, "evaluation_num_env_runners": runners, "num_envs_per_env_runner": copies}
    algorithm = build("PPO", toys.Clock, env_config=lasting(50, 100), **options)
    first, second = (algorithm.train()["env_runners"] for _ in range(2))  # 64 steps in each copy
    assert math.isnan(first["episode_len_mean"]) and first["num_episodes"] == 1
    assert second["episode_len_mean"] == pytest.approx((50 + 50 + 100) / 3)
    assert algorithm.evaluate()["env_runners"]["episode_len_mean"] == 75


def test_an_endless_episode_does_not_hold_the_means_back_for_ever(build, monkeypatch):
    monkeypatch.setattr("skate.rl._tally._LONGEST_AWAITED", 100)
    algorithm = build("PPO", toys.Clock, env_config=lasting(5, None), num_envs_per_env_runner=2)
    assert toys.train(algorithm, 2)["env_runners"]["episode_len_mean"] == 5


def test_evaluation_needs_the_same_spaces(build):
    with pytest.raises(EnvError, match="Acrobot-v1 has other spaces"):
        build("PPO", evaluation_config={"env": "Acrobot-v1"}).evaluate()


def test_callbacks_see_training_and_episodes(build, tmp_path):
    events = []

    class Watch(RLlibCallback):
        def on_algorithm_init(self, *, algorithm, **kwargs):
            events.append(f"init {algorithm.iteration}")

        def on_environment_created(self, *, env, **kwargs):
            events.append(f"made {len(env.envs)}")

        def on_episode_start(self, *, episode, **kwargs):
            super().on_episode_start(episode=episode, **kwargs)
            episode.custom_data["times"] = [episode.get_infos(-1)["time"]]

        def on_episode_step(self, *, episode, env, env_index, **kwargs):
            episode.custom_data["times"].append(env.envs[env_index].unwrapped._time)

        def on_episode_end(self, *, episode, metrics_logger, **kwargs):
            assert episode.custom_data["times"] == [obs[1] for obs in episode.get_observations()] == list(range(6))
            assert episode.is_terminated and len(episode) == len(episode.get_actions()) == episode.get_return() == 5
            metrics_logger.log_value("ended", 1, reduce="sum")

        def on_train_result(self, *, result, metrics_logger, **kwargs):
            result["mine"] = result["training_iteration"]
            metrics_logger.log_value(("deep", "er"), 3)

    config = toys.config("PPO", toys.Clock, train_batch_size=40).callbacks(
        Watch,
        on_evaluate_start=lambda: events.append("evaluating"),
        on_evaluate_end=lambda evaluation_metrics: events.append(evaluation_metrics["env_runners"]["ended"]),
        on_checkpoint_loaded=[lambda algorithm: events.append(f"loaded {algorithm.iteration}")],
    )
    with config.build_algo() as algorithm:
        result = toys.train(algorithm, 2)
        algorithm.evaluate()
        algorithm.restore(algorithm.save(tmp_path))
    assert (result["mine"], result["deep"], result["env_runners"]["ended"]) == (2, {"er": 3}, 8)
    assert events == ["made 4", "init 0", "evaluating", "made 4", 10, "loaded 2"]


def test_older_callbacks_report_custom_metrics(build):
    class Old(DefaultCallbacks):
        def on_episode_end(self, *, worker, base_env, policies, episode, env_index, **kwargs):
            episode.custom_metrics["copy"] = env_index + episode.last_info_for()["time"] - episode.length

    result = build("PPO", toys.Clock, callbacks=Old).train()
    assert result["custom_metrics"] == {"copy_mean": 1.5, "copy_min": 0, "copy_max": 3}


def test_a_hook_that_would_never_be_called_is_refused(build):
    with pytest.raises(ValueError, match="the callback on_postprocess_trajectory"):
        build("PPO", callbacks=type("Mine", (RLlibCallback,), {"on_postprocess_trajectory": lambda self: None}))


def test_logged_values_are_reduced_over_an_iteration_or_a_window():
    logger, results = MetricsLogger(), []
    for values in [1, 2], [6], []:
        for value in values:
            logger.log_dict({"mean": value})
            logger.log_value("window", value, window=2)
            for how in "sum", "lifetime_sum", "min":
                logger.log_value(how, value, reduce=how)
        results.append({})
        logger._report(results[-1])
    assert [list(result.values()) for result in results] == [[1.5, 1.5, 3, 3, 1], [6, 4, 6, 9, 6], [6, 4, 0, 9, 6]]
    assert logger.peek("window") == 4


def test_tensorboard_reads_the_logs_while_training_goes_on(build, tmp_path):
    for options, folder in ({"log_dir": tmp_path / "mine"}, "mine"), ({}, "ray_results/PPO_Clock_"):
        toys.train(algorithm := build("PPO", toys.Clock, **options), 2)
        assert algorithm.logdir.startswith(str(tmp_path / folder))
        points = EventAccumulator(algorithm.logdir).Reload().Scalars("ray/tune/env_runners/episode_return_mean")
        assert [(point.step, point.value) for point in points] == [(128, 5), (256, 5)]
