"""Where runners and learners run: on declared GPUs, on several nodes, and on either engine."""

import os
import signal

import pytest
import torch
from torch import nn

import skate
from rl import toys
from skate import tune
from skate.cluster_utils import Cluster
from skate.rl import PPO, Algorithm
from support import until


def ask_runners(algorithm, question):
    return algorithm.env_runner_group.foreach_env_runner(lambda runner: question())


def node_id():
    return skate.get_runtime_context().get_node_id()


@pytest.mark.conformance
@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
@pytest.mark.parametrize(("name", "runners", "learners"), [("PPO", 2, 2), ("DQN", 1, 0), ("IMPALA", 1, 0)])
def test_a_run_trains_survives_a_death_and_is_restored(cluster, tmp_path, name, runners, learners):
    options = {"num_env_runners": runners, "num_learners": learners, "observation_filter": "MeanStdFilter"}
    with toys.config(name, **options).build_algo() as algorithm:
        algorithm.train()
        os.kill(ask_runners(algorithm, os.getpid)[0], signal.SIGKILL)
        until(lambda: algorithm.train()["fault_tolerance"]["num_remote_worker_restarts"])
        with Algorithm.from_checkpoint(algorithm.save(tmp_path), num_env_runners=0, num_learners=0) as twin:
            assert (toys.weights(twin) == toys.weights(algorithm)).all()


@pytest.mark.conformance
def test_a_trial_has_runners_of_its_own(cluster, tmp_path):
    run = tune.RunConfig(storage_path=tmp_path, stop={"training_iteration": 2}, verbose=0)
    [result] = tune.Tuner(PPO, param_space=toys.config("PPO", num_env_runners=1), run_config=run).fit()
    assert (result.metrics["timesteps_total"], result.metrics["fault_tolerance"]["num_healthy_workers"]) == (256, 1)


def test_runners_and_learners_hold_whole_gpus_or_shares(start, tmp_path):
    class Noting(nn.Linear):
        def forward(self, observations):
            if self.training:
                (tmp_path / f"learner on {skate.get_gpu_ids()[0]}").touch()
            return super().forward(observations)

    start(num_gpus=3)
    gpus = {"num_gpus_per_env_runner": 0.5, "num_gpus_per_learner": 1, "_fake_gpus": True}
    with toys.config("PPO", num_env_runners=2, num_learners=2, network=Noting(4, 4), **gpus).build_algo() as algorithm:
        algorithm.train()
        first, second = ask_runners(algorithm, lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        assert {first, *(file.name[-1] for file in tmp_path.glob("learner on *"))} == {"0", "1", "2"}
        assert first == second and not skate.available_resources().get("GPU")
    until(lambda: skate.available_resources().get("GPU") == 3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about machines without a GPU")
@pytest.mark.parametrize("option", ["num_gpus", "num_gpus_per_learner", "num_gpus_per_env_runner"])
def test_a_gpu_that_torch_cannot_use_is_explained(start, option):
    if runners := int(option == "num_gpus_per_env_runner"):
        start(num_gpus=1)
    config = toys.config("PPO", num_env_runners=runners, **{option: 1})
    with pytest.raises(ValueError, match=f"{option} is 1, but torch .* finds no GPU"), config.build_algo() as algorithm:
        algorithm.train()


def test_runners_spread_over_nodes_and_outlive_one():
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}) as nodes:
        other = nodes.add_node(num_cpus=1)
        with skate.init(nodes.address), toys.config("PPO", num_env_runners=2).build_algo() as algorithm:
            algorithm.train()
            assert set(ask_runners(algorithm, node_id)) == {nodes.head_node.node_id, other.node_id}
            nodes.remove_node(other, allow_graceful=False)
            assert algorithm.train()["timesteps_total"] == 256
            assert ask_runners(algorithm, node_id) == [nodes.head_node.node_id] * 2


def test_local_mode_needs_no_process(start):
    start(local_mode=True)
    with toys.config("PPO", num_env_runners=2).build_algo() as algorithm:
        assert algorithm.train()["timesteps_total"] == 128
        assert ask_runners(algorithm, os.getpid) == [os.getpid()] * 2
