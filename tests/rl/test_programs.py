"""Whole programs: the commands, the examples, and RLlib's own imports under `skate run`."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from matplotlib.image import imread

from skate.rl import Algorithm
from skate.rl._cli import rl
from support import output_of, run_script

ROOT = Path(__file__).parents[2]
SKATE = (sys.executable, "-m", "skate")
QUICK = "--set train_batch_size=256 --set num_epochs=4 --set lr=0.003 --set num_env_runners=0"


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def command(line, code=0):
    result = CliRunner().invoke(rl, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_train_and_then_evaluate(tmp_path):
    output = command(f"train --algo ppo --env CartPole-v1 --stop-return 50 --seed 0 -o run {QUICK}")
    assert "Reached a mean return of 50." in output and str(tmp_path / "run/checkpoint") in output
    assert imread("run/learning_curve.png").std() > 0 and list(tmp_path.glob("run/events.out.tfevents.*"))
    assert not list(tmp_path.rglob("*.pkl"))
    first, second = (command(f"evaluate {folder} --episodes 3 --seed 1") for folder in ("run", "run/checkpoint"))
    assert first == second and float(re.match(r"Mean return (\S+) over 3 episodes", first)[1]) > 50
    assert "holds a run already" in command("train --env CartPole-v1 -o run", code=2)


@pytest.mark.parametrize(("algorithm", "env"), [("DQN", "rl.toys:Chain"), ("SAC", "Pendulum-v1")])
def test_train_stops_at_its_limit_even_if_no_episode_has_ended(algorithm, env):
    assert "Stopped at the limit of 1 steps." in command(f"train --algo {algorithm} --env {env} --steps 1 -o run")
    assert "over 1 episodes" in command("evaluate run --episodes 1 --explore")


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("train --env CartPol-v1", 1, "There is no environment 'CartPol-v1'"),
        ("train --env CartPole-v1 --set gama=1", 1, "Did you mean 'gamma'?"),
        ("train --env CartPole-v1 --set gamma", 2, "'gamma' is not NAME=VALUE"),
        ("train --env CartPole-v1 --algo SAC", 1, "SAC needs a Box"),
        ("train --env CartPole-v1 --algo APPO", 2, "'APPO' is not one of"),
        ("evaluate .", 1, "is not a checkpoint of skate.rl"),
        ("evaluate nowhere", 1, "nowhere"),
    ],
)
def test_a_bad_command_is_explained_and_leaves_nothing(tmp_path, line, code, message):
    assert message in command(line, code)
    assert not list(tmp_path.iterdir())


def test_progress_is_live_and_ctrl_c_keeps_what_was_learned(tmp_path):
    line = [*SKATE, "rl", "train", "--algo=IMPALA", "--env=CartPole-v1", "--steps=1000000000", "--stop-return=inf"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Training IMPALA on CartPole-v1")
            assert re.match(r"[\d,]+ steps, [\d,]+/s, mean return", process.stdout.readline())
        finally:
            process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "") and "Interrupted." in output
    [folder] = tmp_path.glob("ray_results/IMPALA_CartPole-v1_*")
    assert (folder / "learning_curve.png").exists()
    with Algorithm.from_checkpoint(folder / "checkpoint", num_env_runners=0) as algorithm:
        assert algorithm.iteration > 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rl_custom_env.py", r"shortest path in (9\d|100) of 100"), ("rl_serve.py", r"It ends 0\.[0-6] m from the buoy")],
)
def test_the_example_learns(name, expected):
    result = subprocess.run([sys.executable, ROOT / "examples" / name], capture_output=True, text=True)
    assert re.search(expected, result.stdout), result.stdout + result.stderr


def test_an_rllib_program_runs_unchanged_and_ends_without_stop(tmp_path):
    source = """
        import gymnasium as gym
        import ray
        import torch
        from ray import tune
        from ray.rllib.algorithms.algorithm import Algorithm
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.rllib.core.rl_module import RLModule
        from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
        from ray.rllib.env.env_context import EnvContext
        from ray.rllib.models import ModelCatalog
        from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

        def create(config):
            assert isinstance(config, EnvContext)
            return gym.make("CartPole-v1")

        ray.init(num_cpus=2)
        tune.register_env("pole", create)
        config = PPOConfig().environment("pole").training(train_batch_size_per_learner=200, num_epochs=1)
        config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8])).learners(num_learners=1)
        algo = config.build_algo()
        print(algo.train()[ENV_RUNNER_RESULTS][NUM_ENV_STEPS_SAMPLED_LIFETIME], isinstance(algo, Algorithm))
        path = algo.save().checkpoint.path
        module = RLModule.from_checkpoint(f"{path}/learner_group/learner/rl_module/default_policy")
        print(*module.forward_inference({"obs": torch.zeros(3, 4)})["action_dist_inputs"].shape)
        try:
            ModelCatalog.register_custom_model("mine", object)
        except NotImplementedError as error:
            print(str(error).split()[2])
    """
    result = run_script(tmp_path, source, command=(*SKATE, "run"))
    assert result.stdout == "200 True\n3 2\nray.rllib.models.ModelCatalog.register_custom_model:\n"
    assert result.stderr == ""


def test_the_benchmark_runs_and_its_policy_passes(sandboxed):
    table = output_of("benchmarks/rl.py", "learning", "--case=ppo-cartpole", "--rounds=1")
    assert re.search(r"\| PPO \| CartPole-v1 \| 475 \| Skate \| [\d,]+ \| [\d.]+ \|", table), table


def test_without_learners_no_process_waits_to_import_the_compiler_of_torch(tmp_path):
    source = """
        import os, sys, skate
        from skate.rl import PPOConfig
        def loaded(runner):
            return "libtorch" in open(f"/proc/{os.getppid()}/maps").read(), "torch._dynamo" in sys.modules
        skate.init(num_cpus=2)
        algorithm = PPOConfig().environment("CartPole-v1").training(train_batch_size=128, num_epochs=1).build_algo()
        algorithm.train()
        print("torch._dynamo" in sys.modules, algorithm.env_runner_group.foreach_env_runner(loaded))
    """
    assert run_script(tmp_path, source, env={"HOME": str(tmp_path)}).stdout == "False [(True, False), (True, False)]\n"
