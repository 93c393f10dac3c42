"""Options: their defaults, spellings and refusals."""

import pickle
import re
import sys
from pathlib import Path

import pytest

from rl import toys
from skate import tune
from skate.rl import PPO, DefaultModelConfig, DQNConfig, IMPALAConfig, PPOConfig, SACConfig
from skate.rl._spellings import IGNORED
from skate.rl.agents import ppo as old_ppo
from skate.rl.algorithms.appo import APPO, APPOConfig
from skate.rl.connectors.env_to_module import FlattenObservations, MeanStdFilter
from skate.rl.core.rl_module import RLModuleSpec
from support import run_script


def test_the_defaults_are_rllibs():
    expected = {
        PPOConfig: "lr=5e-5 gamma=0.99 train_batch_size=4000 minibatch_size=128 num_epochs=30 lambda_=1 clip_param=0.3 "
        "vf_clip_param=10 vf_loss_coeff=1 entropy_coeff=0 kl_coeff=0.2 kl_target=0.01 num_env_runners=2",
        DQNConfig: "lr=5e-4 train_batch_size=32 target_network_update_freq=500 double_q=1 dueling=1 n_step=1 "
        "num_steps_sampled_before_learning_starts=1000 num_env_runners=0 min_sample_timesteps_per_iteration=1000",
        SACConfig: "actor_lr=3e-5 critic_lr=3e-4 alpha_lr=3e-4 tau=0.005 twin_q=1 train_batch_size=256 "
        "num_steps_sampled_before_learning_starts=1500",
    }
    for cls, pairs in expected.items():
        for name, value in (pair.split("=") for pair in pairs.split()):
            assert getattr(cls(), name) == float(value), name
    assert (DefaultModelConfig().fcnet_hiddens, DefaultModelConfig().fcnet_activation) == ((256, 256), "tanh")


def test_methods_change_and_return_the_config_and_copies_are_apart():
    config = PPOConfig()
    assert config.environment("A", env_config={"a": [1]}).framework("torch").api_stack().training(lr=0.5) is config
    config.environment(env_config={"b": 2})
    twin = config.copy()
    twin.env_config["a"].append(2)
    twin.lr = 0.25
    assert repr(config) == "PPOConfig(env='A', env_config={'a': [1], 'b': 2}, lr=0.5)"
    assert (twin["lr"], twin.get("nothing", 1), PPOConfig().env_config) == (0.25, 1, {})


@pytest.mark.parametrize("cls", [PPOConfig, DQNConfig, SACConfig, IMPALAConfig])
def test_a_config_survives_a_dict_and_a_pickle(cls):
    config = cls().training(gamma=0.5).rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[3]))
    assert vars(cls.from_dict(config.to_dict())) == vars(pickle.loads(pickle.dumps(config))) == vars(config)
    assert dict(config) == config.to_dict()


def test_older_spellings_reach_the_same_options():
    old = PPOConfig().rollouts(num_rollout_workers=5, num_envs_per_worker=6).exploration(explore=False)
    old.training(sgd_minibatch_size=7, num_sgd_iter=8, lr_schedule=[[0, 1], [9, 0]], entropy_coeff_schedule=None)
    old.update_from_dict({"lambda": 0.5, "vf_share_layers": True, "log_level": "ERROR"})
    new = PPOConfig().env_runners(num_env_runners=5, num_envs_per_env_runner=6, explore=False)
    new.training(minibatch_size=7, num_epochs=8, lr=[[0, 1], [9, 0]], lambda_=0.5, model={"vf_share_layers": True})
    assert old.to_dict() == new.to_dict()
    assert old["num_workers"] == 5


def test_the_oldest_trainers_take_a_dict():
    config = old_ppo.DEFAULT_CONFIG | {"num_workers": 0, "train_batch_size": 64, "num_sgd_iter": 1}
    with old_ppo.PPOTrainer(config, env="CartPole-v1") as trainer:
        assert trainer.train()["timesteps_total"] == 64


def test_the_older_way_to_set_epsilon(build):
    old = {"type": "EpsilonGreedy", "initial_epsilon": 0.8, "final_epsilon": 0.4, "epsilon_timesteps": 256}
    assert build("DQN", exploration_config=old).train()["env_runners"]["epsilon"] == pytest.approx(0.6)


def test_the_connectors_that_skate_has(build):
    flat = build("PPO", env_to_module_connector=lambda env: FlattenObservations())
    both = build("PPO", env_to_module_connector=lambda env, spaces, device: [FlattenObservations(), MeanStdFilter()])
    assert flat.get_module().features.normalizer is None is not both.get_module().features.normalizer


def test_search_spaces_wait_for_tune():
    config = toys.config("PPO", lr=tune.uniform(0, 1), num_epochs=tune.grid_search([1, 2]))
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[tune.choice([1, 2])]))
    assert config.to_dict()["num_epochs"] == {"grid_search": [1, 2]}
    with pytest.raises(ValueError, match="lr holds a search space"):
        config.build_algo()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: PPOConfig().training(gamma=1.5), "gamma must be a number from 0 to 1, not 1.5"),
        (lambda: PPOConfig().training(lr=float("nan")), "lr must be"),
        (lambda: PPOConfig().training(lr=[(5, 1), (2, 0)]), "rising steps"),
        (lambda: PPOConfig().training(num_epochs=2.5), "whole number from 1, not 2.5"),
        (lambda: PPOConfig().training(num_epoch=2), "the option 'num_epoch' of PPOConfig. Did you mean 'num_epochs'"),
        (lambda: setattr(DQNConfig(), "clip_param", 1), "the option 'clip_param' of DQNConfig"),
        (lambda: PPOConfig().environment(toys.Chain()), "env must be a name, a class or a function"),
        (lambda: PPOConfig().learners(num_gpus_per_learner=1.5), "a whole number or a fraction of 1"),
        (lambda: PPOConfig().framework("tf2"), "does not support framework.*'tf2'"),
        (lambda: PPOConfig().training(model={"use_lstm": True}), r"model_config\['use_lstm'\]=True"),
        (lambda: PPOConfig().callbacks(on_learn_on_batch=print), "the callback on_learn_on_batch"),
        (lambda: DefaultModelConfig(fcnet_hidden=[1]), "'fcnet_hidden' in model_config"),
        (lambda: RLModuleSpec(module_class=object), r"rl_module\(network="),
        (lambda: SACConfig().training(lr=1), "SAC has actor_lr"),
        (lambda: PPOConfig().build_algo(), "There is no environment"),
        (lambda: toys.config("PPO", model={"widht": 1}).build_algo(), "'widht' in model_config"),
        (lambda: toys.config("PPO", exploration_config={"type": "Curiosity"}).build_algo(), "Curiosity"),
        (lambda: toys.config("PPO", env_to_module_connector=lambda env: "mine").build_algo(), "the connector 'mine'"),
        (lambda: toys.config("PPO", evaluation_config={"explor": 1}).build_algo(), "Did you mean 'explore'"),
        (lambda: toys.config("PPO", num_gpus=1, num_learners=2).build_algo(), "set num_gpus_per_learner"),
        (lambda: toys.config("DQN", replay_buffer_config={"size": 1}).build_algo(), "'size' in replay_buffer_config"),
        (lambda: toys.config("DQN", buffer_size=3).build_algo().train(), "capacity of 3 is less than one round"),
    ],
)
def test_a_bad_option_is_refused_by_name(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_multi_agent_training_and_appo_are_refused_by_name():
    for use in lambda: PPOConfig().multi_agent(policies={"a"}), lambda: PPO({"multiagent": {}}):
        with pytest.raises(NotImplementedError, match="multi-agent training"):
            use()
    for use in APPOConfig, APPO:
        with pytest.raises(NotImplementedError, match="APPO"):
            use()


def test_the_guide_names_every_option():
    named = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/rl.md").read_text()))
    options = {name for cls in (PPOConfig, DQNConfig, SACConfig, IMPALAConfig) for name in cls().to_dict()}
    assert not (options | IGNORED) - named - {"callback_functions", "lambda"}


def test_the_package_loads_lazily_and_names_its_extra(tmp_path):
    source = """
        import sys
        import skate.rl._cli
        assert not {"torch", "gymnasium", "numpy"} & set(sys.modules)
        sys.modules["gymnasium"] = None
        from skate.rl import PPOConfig
    """
    errors = run_script(tmp_path, source, command=(sys.executable,), check=False).stderr
    assert "skate.rl needs gymnasium, which is not installed. Run `pip install gymnasium`" in errors
