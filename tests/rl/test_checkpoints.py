"""Saving, restoring and exporting."""

import json
import os
import threading

import numpy as np
import pytest
import torch

import skate
from rl import toys
from skate import tune
from skate.rl import PPO, Algorithm, RLModule
from support import run_script

POLICY = "learner_group/learner/rl_module/default_policy"


def everything(algorithm):
    return algorithm.get_weights(), algorithm._learner.get_state()


@pytest.mark.parametrize("name", toys.ALGORITHMS)
def test_a_restored_run_has_all_the_state_and_goes_on_alike(build, tmp_path, name):
    options = {"store_buffer_in_checkpoints": True, "n_step": 2} if name in ("DQN", "SAC") else {}
    last = toys.train(original := build(name, observation_filter="MeanStdFilter", **options), 2)
    saved = original.save(tmp_path / "saved")
    assert saved.checkpoint.path == os.fspath(saved) == str(saved) == str(tmp_path / "saved")
    with Algorithm.from_checkpoint(saved) as twin:
        assert type(twin) is type(original)
        torch.testing.assert_close(everything(twin), everything(original), atol=0, rtol=0)
        assert everything(twin)[1]["optimizer"][0]["step"] > 0
        original.train()
        original.restore(saved)
        first, second = original.train(), twin.train()
        assert (toys.weights(original) == toys.weights(twin)).all()
    assert first["learners"] == second["learners"]
    assert (second["training_iteration"], second["timesteps_total"]) == (3, 384)
    assert second["num_env_steps_trained_lifetime"] > last["num_env_steps_trained_lifetime"]
    assert second["episodes_total"] >= last["episodes_total"]


def test_exploration_goes_on_and_an_empty_buffer_is_filled_before_learning(build, tmp_path):
    options = {"epsilon": [(0, 1), (1024, 0)], "num_steps_sampled_before_learning_starts": 200}
    toys.train(original := build("DQN", **options), 2)
    (restored := build("DQN", **options)).restore_from_path(original.save_to_path(tmp_path))
    assert (restored.get_module().epsilon, len(restored.local_replay_buffer)) == (0.75, 0)
    result = restored.train()
    assert result["env_runners"]["epsilon"] == 0.625
    assert result["learners"]["__all_modules__"]["num_env_steps_trained"] == 0
    assert restored.train()["learners"]["__all_modules__"]["num_env_steps_trained"] > 0


def test_the_restoring_config_sets_the_hyperparameters(build, tmp_path):
    (original := build("PPO")).train()
    with PPO.from_checkpoint(original.save(tmp_path), lr=0) as frozen:
        frozen.train()
        assert (toys.weights(frozen) == toys.weights(original)).all()


def test_a_restored_run_does_not_repeat_its_first_episodes(build, tmp_path):
    def first_observation(algorithm):
        return algorithm.env_runner_group.sample(1)[0].batch["obs"].tolist()

    (original := build("PPO")).train()
    fresh, restored = build("PPO"), build("PPO")
    restored.restore(original.save(tmp_path))
    for algorithm in fresh, restored:
        algorithm.env_runner_group.publish(algorithm.get_module())
    assert first_observation(fresh) != first_observation(restored)


def test_a_plain_config_leaves_no_pickle_and_restore_reads_none(build, tmp_path):
    build("DQN", store_buffer_in_checkpoints=True).save(tmp_path / "plain")
    assert not list(tmp_path.rglob("*.pkl"))
    Algorithm.from_checkpoint(tmp_path / "plain").stop()

    options = {"env": toys.Clock, "network": torch.nn.Linear(2, 3)}
    (original := build("PPO", **options)).train()
    original.save(tmp_path / "custom")
    for file in tmp_path.rglob("*.pkl"):
        file.unlink()
    (restored := build("PPO", **options)).restore(str(tmp_path / "custom"))
    assert (toys.weights(restored) == toys.weights(original)).all()
    with pytest.raises(ValueError, match=r"Cannot load .* call restore\(\)"):
        Algorithm.from_checkpoint(tmp_path / "custom")


def test_a_config_that_cannot_be_pickled_costs_no_weights(build, tmp_path, caplog):
    options = {"env": toys.Clock, "env_config": {"lock": threading.Lock()}}
    (original := build("PPO", **options)).train()
    with Algorithm.from_checkpoint(original.save(tmp_path), env_config={}) as restored:
        assert (toys.weights(restored) == toys.weights(original)).all()
    assert "The checkpoint lacks env_config" in caplog.text


def test_a_registered_environment_comes_along(build, tmp_path, monkeypatch):
    tune.register_env("clock", toys.Clock)
    saved = build("PPO", "clock").save(tmp_path)
    monkeypatch.setattr("skate.tune.registry._environments", {})
    with Algorithm.from_checkpoint(saved) as restored:
        assert restored.evaluate()["episode_len_mean"] == 5


def test_the_policy_loads_alone_from_rllibs_paths(build, tmp_path):
    (algorithm := build("SAC", observation_filter="MeanStdFilter")).train()
    algorithm.stop()
    algorithm.save(tmp_path)
    obs = np.array([0.1, 0.9, 5], np.float32)
    for module in (
        RLModule.from_checkpoint(tmp_path / POLICY),
        RLModule.from_checkpoint((tmp_path / POLICY).parent)["default_policy"],
        RLModule.from_checkpoint(algorithm.get_module().save_to_path(tmp_path / "alone")),
    ):
        assert module.compute_single_action(obs) == algorithm.compute_single_action(obs, explore=False)
        assert module.features.normalizer.count == 128
    assert not skate.is_initialized()


def test_weights_are_copied_in_and_out(build):
    first, second = build("PPO"), build("PPO", seed=1)
    taken, before = first.get_weights(), toys.weights(first)
    first.train()
    second.set_weights(taken)
    assert (toys.weights(second) == before).all()
    with pytest.raises(KeyError, match="no policy 'player'"):
        second.set_weights({"player": {}})


def test_a_failed_save_keeps_the_earlier_checkpoint(build, tmp_path, monkeypatch):
    (algorithm := build("PPO")).save(tmp_path / "saved")
    before = toys.weights(algorithm)
    algorithm.train()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(algorithm, "_save_more", lambda folder: 1 / 0)
        algorithm.save(tmp_path / "saved")
    algorithm.restore(tmp_path / "saved")
    assert (toys.weights(algorithm) == before).all() and algorithm.iteration == 0
    assert not list(tmp_path.glob("saved/.saving*"))


def newer(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("algorithm.json", newer, "format version 99.*Upgrade Skate"),
        (f"{POLICY}/module.json", newer, "format version 99"),
        ("algorithm.json", os.remove, "is not a checkpoint of skate.rl"),
        ("algorithm.json", lambda file: file.write_text("{"), "algorithm.json, which is missing or damaged"),
        (f"{POLICY}/weights.pt", lambda file: os.truncate(file, 100), "weights.pt, which is missing or damaged"),
        (f"{POLICY}/weights.pt", lambda file: torch.save(threading.Thread, file), "weights.pt, which is missing or"),
        ("learner_group/learner/state.pt", os.remove, "state.pt, which is missing"),
    ],
)
def test_a_bad_checkpoint_is_explained_and_changes_nothing(build, tmp_path, file, harm, message):
    build("PPO", seed=1).save(tmp_path / "saved")
    harm(tmp_path / "saved" / file)
    (algorithm := build("PPO")).train()
    before = toys.weights(algorithm)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        algorithm.restore(tmp_path / "saved")
    assert (toys.weights(algorithm) == before).all() and algorithm.iteration == 1


def test_another_algorithms_or_networks_checkpoint_is_refused(build, tmp_path):
    saved = build("PPO").save(tmp_path)
    with pytest.raises(ValueError, match="a checkpoint of PPO, which IMPALA cannot use"):
        build("IMPALA").restore(saved)
    with pytest.raises(ValueError, match=r"encoder.0.weight is \(16, 4\) in them, and \(8, 4\) here"):
        build("PPO", model={"fcnet_hiddens": [8]}).restore(saved)


def test_an_exported_policy_runs_with_torch_alone(build, tmp_path):
    (algorithm := build("PPO", "Pendulum-v1", observation_filter="MeanStdFilter")).train()
    algorithm.export_policy_model(tmp_path)
    source = """
        import sys
        sys.modules["skate"] = sys.modules["gymnasium"] = None
        import torch
        print(torch.export.load("model.pt2").module()(torch.tensor([[0.5, -0.5, 3.0]])).item())
    """
    expected = algorithm.compute_single_action([0.5, -0.5, 3], explore=False).item()
    assert float(run_script(tmp_path, source).stdout) == pytest.approx(expected)
