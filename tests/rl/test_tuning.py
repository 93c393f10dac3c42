"""Algorithms as Tune's trainables, on two CPUs."""

import pytest

import skate
from rl import toys
from skate import tune
from skate.rl import DQN, PPO, Algorithm, PPOConfig, RLModule
from skate.tune.schedulers import PopulationBasedTraining
from support import until

pytestmark = pytest.mark.usefixtures("shared")

RETURN = "env_runners/episode_return_mean"


@pytest.fixture
def fit(tmp_path):
    def fit(trainable, config, iterations, **options):
        run = tune.RunConfig(storage_path=tmp_path, stop={"training_iteration": iterations}, verbose=0)
        search = tune.TuneConfig(metric=RETURN, mode="max", **options)
        results = tune.Tuner(trainable, param_space=config, tune_config=search, run_config=run).fit()
        assert not results.errors
        until(lambda: skate.available_resources().get("CPU") == 2)
        return results

    return fit


@pytest.mark.parametrize(
    ("options", "bundles"),
    [
        ({}, [{"CPU": 1}] * 2),
        ({"num_env_runners": 0}, [{"CPU": 1}]),
        ({"num_cpus_per_env_runner": 1}, [{"CPU": 1}] * 3),
        ({"num_env_runners": 0, "num_gpus": 0.5}, [{"CPU": 1, "GPU": 0.5}]),
        ({"num_learners": 2, "num_gpus_per_learner": 1}, [{"CPU": 1}] * 2 + [{"GPU": 1}] * 2),
    ],
)
def test_a_trial_asks_for_what_fits_unless_told_otherwise(options, bundles):
    assert PPO.default_resource_request(PPOConfig().training(**options)).bundles == bundles


def test_a_sweep_by_name_finds_the_config_that_learns(fit):
    tune.register_env("chain", lambda config: toys.Chain())
    config = toys.config("PPO", "chain", num_env_runners=2, lr=tune.grid_search([0, 0.03]))
    best = fit("PPO", config, 10).get_best_result()
    assert best.config["lr"] == 0.03 and best.metrics["fault_tolerance"]["num_healthy_workers"] == 2
    assert RLModule.from_checkpoint(best.checkpoint).compute_actions([0, 1, 2]).tolist() == [1, 1, 1]
    with Algorithm.from_checkpoint(best.checkpoint, num_env_runners=0) as algorithm:
        assert algorithm.train()["training_iteration"] == 11


def test_tune_run_takes_the_older_keys(tmp_path):
    config = {"env": "CartPole-v1", "num_workers": 0, "timesteps_per_iteration": 50, "learning_starts": 90}
    analysis = tune.run("DQN", config=config, stop={"timesteps_total": 100}, storage_path=tmp_path, verbose=0)
    assert analysis.get_best_trial("episode_reward_mean", "max").last_result["training_iteration"] == 2
    assert tune.registry.get_trainable_cls("DQN") is DQN


def test_a_trial_may_have_learners(fit):
    config = toys.config("PPO", num_env_runners=1, num_learners=2, num_cpus_per_learner=0.5)
    assert fit(PPO, config, 1)[0].metrics["num_env_steps_trained_lifetime"] == 128


def test_pbt_gives_the_worse_trial_the_better_ones_weights_and_a_new_config(fit):
    """The trials take turns, since each has both CPUs. The mutation takes lambda above its range."""
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=8,
        hyperparam_mutations={"lr": tune.uniform(0, 1), "lambda": tune.uniform(0.9, 1)},
        perturbation_factors=(1.2, 1.2),
        resample_probability=0,
        synch=True,
    )
    config = toys.config("PPO", toys.Chain, num_env_runners=1, lr=tune.grid_search([0.0, 0.03]))
    results = fit(PPO, config, 10, scheduler=pbt)
    rates = [each.metrics["learners"]["default_policy"]["default_optimizer_learning_rate"] for each in results]
    assert rates == pytest.approx([0.036, 0.03])
    assert all(each.metrics["episode_reward_mean"] > 0.8 for each in results)
    assert [each.metrics["timesteps_total"] for each in results] == [1280] * 2


def test_appo_is_refused_by_name(tmp_path):
    with pytest.raises(NotImplementedError, match="does not support APPO"):
        tune.run("APPO", config={"env": "CartPole-v1"}, storage_path=tmp_path, verbose=0)
