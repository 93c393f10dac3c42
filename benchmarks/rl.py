"""Measure skate.rl beside RLlib and Stable-Baselines3, and print Markdown tables. Keep the machine idle.

speed: PPO's steps a second. scaling: what a second runner gains on a slow environment. learning: the steps and
seconds until a policy is good enough.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sandbox

SKATE = [sys.executable, "-m", "skate", "run"]
SB3 = "Stable-Baselines3"
BATCH = 4096

Act = Callable[[Any], Any]


# Speed


def ppo_speed() -> float:
    """The same Ray program for Skate and for RLlib."""
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig

    ray.init(num_cpus=3, include_dashboard=False)
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=2, num_envs_per_env_runner=8)
    config.training(train_batch_size_per_learner=BATCH, minibatch_size=256, num_epochs=4, lr=1e-3)
    algorithm = config.rl_module(model_config={"fcnet_hiddens": [64, 64]}).debugging(seed=0).build_algo()
    return rate(algorithm.train, BATCH)


def sb3_speed() -> float:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    envs = make_vec_env("CartPole-v1", 16)
    model = PPO("MlpPolicy", envs, learning_rate=1e-3, n_steps=BATCH // 16, batch_size=256, n_epochs=4, seed=0)
    return rate(lambda: model.learn(BATCH, reset_num_timesteps=False), BATCH)


def slow_speed(runners: int) -> float:
    """Each step computes for a millisecond. The time includes learning."""
    import gymnasium

    from skate.rl import PPOConfig

    class Slow(gymnasium.Wrapper):
        def step(self, action: Any) -> Any:
            until = time.thread_time() + 0.001
            while time.thread_time() < until:
                pass
            return super().step(action)

    config = PPOConfig().environment(lambda: Slow(gymnasium.make("CartPole-v1")))
    config.env_runners(num_env_runners=runners, num_envs_per_env_runner=4)
    config.training(train_batch_size=1024, minibatch_size=256, num_epochs=2, model={"fcnet_hiddens": [64, 64]})
    return rate(config.build_algo().train, 1024, repeats=4)


def rate(iterate: Callable[[], Any], steps: int, repeats: int = 8) -> float:
    iterate()
    began = time.perf_counter()
    for _ in range(repeats):
        iterate()
    return repeats * steps / (time.perf_counter() - began)


# Learning


@dataclass(frozen=True)
class Case:
    """The settings of PPO, DQN and SAC follow RL Baselines3 Zoo's, and are the same on both sides."""

    algorithm: str
    env: str
    goal: float
    check_every: int
    most_steps: int
    skate: dict[str, Any]
    sb3: dict[str, Any] | None = None
    envs: int = 1


SMALL = {"fcnet_hiddens": [64, 64]}
WIDE = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "head_fcnet_hiddens": []}
UNIFORM = {"type": "ReplayBuffer", "capacity": 100_000}
PLAIN_PPO = {"model": SMALL, "clip_param": 0.2, "kl_coeff": 0, "vf_loss_coeff": 0.5, "grad_clip": 0.5}

CASES = {
    "ppo-cartpole": Case(
        "PPO",
        "CartPole-v1",
        475,
        check_every=2048,
        most_steps=100_000,
        envs=8,
        skate={
            **PLAIN_PPO,
            "train_batch_size": 256,
            "minibatch_size": 256,
            "num_epochs": 20,
            "lambda_": 0.8,
            "gamma": 0.98,
            "lr": 1e-3,
        },
        sb3={"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gae_lambda": 0.8, "gamma": 0.98, "learning_rate": 1e-3},
    ),
    "dqn-cartpole": Case(
        "DQN",
        "CartPole-v1",
        475,
        check_every=1024,
        most_steps=100_000,
        skate={
            "model": WIDE,
            "lr": 2.3e-3,
            "train_batch_size": 64,
            "rollout_fragment_length": 256,
            "training_intensity": 32,
            "grad_clip": 10,
            "target_network_update_freq": 256,
            "epsilon": [(0, 1), (8000, 0.04)],
            "double_q": False,
            "dueling": False,
            "replay_buffer_config": UNIFORM,
        },
        sb3={
            "policy_kwargs": {"net_arch": [256, 256]},
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "train_freq": 256,
            "gradient_steps": 128,
            "target_update_interval": 10,
            "exploration_fraction": 0.08,
            "exploration_final_eps": 0.04,
            "learning_starts": 1000,
            "buffer_size": 100_000,
        },
    ),
    "impala-cartpole": Case(
        "IMPALA",
        "CartPole-v1",
        475,
        check_every=4096,
        most_steps=500_000,
        envs=8,
        skate={
            "model": SMALL,
            "num_env_runners": 2,
            "rollout_fragment_length": 32,
            "train_batch_size": 256,
            "lr": 2e-3,
        },
    ),
    "ppo-acrobot": Case(
        "PPO",
        "Acrobot-v1",
        -100,
        check_every=4096,
        most_steps=300_000,
        envs=16,
        skate={
            **PLAIN_PPO,
            "train_batch_size": 4096,
            "minibatch_size": 64,
            "num_epochs": 4,
            "lambda_": 0.94,
            "lr": 3e-4,
        },
        sb3={"n_steps": 256, "batch_size": 64, "n_epochs": 4, "gae_lambda": 0.94, "learning_rate": 3e-4},
    ),
    "sac-pendulum": Case(
        "SAC",
        "Pendulum-v1",
        -200,
        check_every=500,
        most_steps=20_000,
        skate={
            "model": WIDE,
            "actor_lr": 1e-3,
            "critic_lr": 1e-3,
            "alpha_lr": 1e-3,
            "num_steps_sampled_before_learning_starts": 100,
            "replay_buffer_config": UNIFORM,
        },
        sb3={"learning_rate": 1e-3, "learning_starts": 100, "buffer_size": 100_000},
    ),
}


class Judge:
    """A policy passes when it reaches the goal, without exploring, over 10 episodes and then over 100 others."""

    def __init__(self, case: Case) -> None:
        import gymnasium

        self._case, self._envs = case, [gymnasium.make(case.env) for _ in range(100)]
        self._checks, self._training_s, self._since = 0, 0.0, time.perf_counter()
        self.outcome: dict[str, Any] = {}

    def is_over(self, steps: int, act: Act) -> bool:
        """The clock stands still in here."""
        if steps // self._case.check_every == self._checks:
            return False
        self._training_s += time.perf_counter() - self._since
        self._checks = steps // self._case.check_every
        passes = all(self._mean_return(act, count) >= self._case.goal for count in (10, 100))
        self.outcome = {"steps": steps, "seconds": self._training_s, "passed": passes}
        self._since = time.perf_counter()
        return passes or steps >= self._case.most_steps

    def _mean_return(self, act: Act, count: int) -> float:
        import numpy as np

        first_seed, total = 1000 * self._checks + count, 0.0
        playing = {env: env.reset(seed=first_seed + index)[0] for index, env in enumerate(self._envs[:count])}
        while playing:
            for env, action in zip(list(playing), act(np.array(list(playing.values()))), strict=True):
                playing[env], reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                if terminated or truncated:
                    del playing[env]
        return total / count


def skate_learns(name: str, seed: int) -> dict[str, Any]:
    import torch

    import skate.rl

    torch.set_num_threads(1)
    case = CASES[name]
    usual = {"num_env_runners": 0, "num_envs_per_env_runner": case.envs, "seed": seed, "min_time_s_per_iteration": 0}
    length = {"min_sample_timesteps_per_iteration": case.check_every}
    with getattr(skate.rl, case.algorithm)(usual | length | case.skate, case.env) as algorithm:
        judge = Judge(case)
        while not judge.is_over(algorithm.train()["timesteps_total"], algorithm.get_module().compute_actions):
            pass
    return judge.outcome


def sb3_learns(name: str, seed: int) -> dict[str, Any]:
    import stable_baselines3
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Check(BaseCallback):
        is_over = False

        def _on_rollout_start(self) -> None:  # which follows an update
            self.is_over = judge.is_over(model.num_timesteps, lambda obs: model.predict(obs, deterministic=True)[0])

        def _on_step(self) -> bool:
            return not self.is_over

    torch.set_num_threads(1)
    case = CASES[name]
    envs = make_vec_env(case.env, case.envs)
    model = getattr(stable_baselines3, case.algorithm)("MlpPolicy", envs, seed=seed, **case.sb3 or {})
    judge = Judge(case)
    model.learn(case.most_steps, Check())
    return judge.outcome


# Tables

ROLES = {role.__name__: role for role in (ppo_speed, sb3_speed, slow_speed, skate_learns, sb3_learns)}


def measure(launcher: list[str], role: Callable[..., Any], *arguments: Any) -> Any:
    call = json.dumps([role.__name__, *arguments])
    with sandbox.started(["sh", "-c", 'exec "$@" 2>&1', "sh", *launcher, __file__, f"--call={call}"]) as process:
        printed = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{printed}\n{' '.join(launcher)} failed.")
    return json.loads(printed.rpartition("RESULT ")[2].splitlines()[0])


def speed(options: argparse.Namespace) -> Iterator[str]:
    peers = {"RLlib": ([options.peers], ppo_speed), SB3: ([options.peers], sb3_speed)} if options.peers else {}
    yield from ratios({"Skate": (SKATE, ppo_speed), **peers}, options.rounds)


def scaling(options: argparse.Namespace) -> Iterator[str]:
    yield from ratios({"2 runners": (SKATE, slow_speed, 2), "1 runner": (SKATE, slow_speed, 1)}, options.rounds)


def ratios(sides: dict[str, Any], rounds: int) -> Iterator[str]:
    first, runs = next(iter(sides)), [{name: measure(*side) for name, side in sides.items()} for _ in range(rounds)]
    yield f"| | Steps a second | Advantage of {first} |\n|---|--:|--:|"
    for name in sides:
        steps, ratio = map(statistics.median, zip(*[(run[name], run[first] / run[name]) for run in runs], strict=True))
        yield f"| {name} | {steps:,.0f} | {ratio:.2f}x |"


def learning(options: argparse.Namespace) -> Iterator[str]:
    yield "| Algorithm | Environment | Goal | Library | Steps, by seed | Seconds, by seed |\n|---|---|--:|---|--:|--:|"
    for name in options.case or CASES:
        case, sides = CASES[name], {"Skate": (SKATE, skate_learns)}
        if options.peers and case.sb3:
            sides[SB3] = [options.peers], sb3_learns
        for library, side in sides.items():
            runs = [measure(*side, name, seed) for seed in range(options.rounds)]
            steps = " / ".join(f"{'' if run['passed'] else 'not in '}{run['steps']:,}" for run in runs)
            seconds = " / ".join(f"{run['seconds']:.1f}" for run in runs)
            yield f"| {case.algorithm} | {case.env} | {case.goal} | {library} | {steps} | {seconds} |"


def main() -> None:
    tables = {table.__name__: table for table in (speed, scaling, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="one table (default: all)")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter with ray[rllib] and stable-baselines3")
    parser.add_argument("--rounds", type=int, default=3, help="the runs, or seeds, of each side (default: 3)")
    parser.add_argument("--case", action="append", choices=CASES, help="one case of learning (default: all)")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        print("\nRESULT", json.dumps(ROLES[options.call[0]](*options.call[1:])), flush=True)
        return
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if obstacle := sandbox.obstacle():
        sys.exit(f"Cannot isolate the benchmark: {obstacle}.")
    for name in [options.table] if options.table else tables:
        for line in tables[name](options):
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
