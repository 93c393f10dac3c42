"""Where ranks run: on declared GPUs, inside other work, and on nodes that come and go."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import skate
from skate import train
from skate.cluster_utils import Cluster
from skate.train import TrainingFailedError, UserCallback
from skate.train.torch import TorchConfig
from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import until
from train.training import column, contents, descend, die, first_time, gather, rank, report_files, trainer

GLOO = TorchConfig(backend="gloo")


def devices():
    return gather(([str(device) for device in train.torch.get_devices()], os.environ["CUDA_VISIBLE_DEVICES"]))


@pytest.mark.conformance
def test_a_run_trains_checkpoints_and_survives_a_death(cluster, fit, tmp_path):
    def interrupt(epoch, step):
        if (rank(), epoch, step) == (1, 1, 1) and first_time(tmp_path / "failed"):
            die()

    result = fit(lambda: descend(3, interrupt), max_failures=1)
    assert (result.return_value[1], column(result, "epoch")) == (1, [0, 1, 2])
    assert result.checkpoint.to_dict()["net"]["weight"].tolist() == result.return_value[0]


@pytest.mark.conformance
def test_ranks_see_their_groups_gpus_and_pick_their_own(start, fit):
    start(num_gpus=5)
    other = skate.remote(num_gpus=1, num_cpus=0)(type("Other", (), {"ids": lambda self: skate.get_gpu_ids()})).remote()
    (taken,) = skate.get(other.ids.remote())
    result = fit(devices, use_gpu=True, resources_per_worker={"GPU": 2}, torch_config=GLOO)
    visible = ",".join(str(gpu) for gpu in range(5) if gpu != int(taken))
    assert sorted(device for own, _ in result.return_value for device in own) == [f"cuda:{n}" for n in range(4)]
    assert [seen for _, seen in result.return_value] == [visible] * 2


@pytest.mark.conformance
def test_ranks_can_share_a_gpu(start, fit):
    start(num_gpus=1)
    result = fit(devices, use_gpu=True, resources_per_worker={"GPU": 0.5}, torch_config=GLOO)
    assert result.return_value == [(["cuda:0"], "0")] * 2


@pytest.mark.conformance
@pytest.mark.parametrize("kind", ["task", "actor"])
def test_a_trainer_runs_inside_work_that_holds_a_cpu_it_needs(cluster, tmp_path, kind):
    def run(*self):
        return trainer(tmp_path, lambda: gather(rank())).fit().return_value

    runner = skate.remote(num_cpus=1)(run if kind == "task" else type("Runner", (), {"run": run}))
    assert skate.get(runner.remote() if kind == "task" else runner.remote().run.remote()) == [0, 1]


def test_the_first_ranks_on_a_machine_share_one_import_of_torch(start, fit):
    start()
    result = fit(lambda: gather("libtorch" in Path(f"/proc/{os.getppid()}/maps").read_text()))
    assert result.return_value == [True, True]


def test_a_group_that_can_never_fit_fails_at_once(start, fit):
    start()
    with pytest.raises(
        TrainingFailedError, match=r"never be room for 3 workers with 1 CPU each. The cluster has 2 CPU"
    ):
        fit(lambda: None, 3, max_failures=-1)
    with pytest.raises(TrainingFailedError, match=r"never be room for 1 worker with 1 GPU each. The cluster has 0 GPU"):
        fit(lambda: None, 1, use_gpu=True)


def test_local_mode_runs_one_worker_and_leaves_the_process_as_it_was(start, fit):
    start(local_mode=True)
    before = dict(os.environ)
    for name in ("first", "second"):
        result = fit(lambda: (descend(2), os.getpid()), 1, name=name)
        assert (result.return_value[1], column(result, "epoch")) == (os.getpid(), [0, 1])
    assert dict(os.environ) == before
    with pytest.raises(ValueError, match="use num_workers=1"):
        fit(lambda: None)


def test_a_group_holds_nothing_until_all_of_it_fits(start, fit, tmp_path):
    start()
    holder = skate.remote(num_cpus=1)(type("Holder", (), {})).remote()
    skate.get(holder.__ray_ready__.remote())
    waiting = threading.Thread(target=fit, args=[lambda: (tmp_path / "began").touch()])
    waiting.start()
    until(lambda: any(group["state"] == "PENDING" for group in skate.util.placement_group_table().values()))
    assert skate.get(skate.remote(lambda: "ran").remote()) == "ran"
    assert not (tmp_path / "began").exists()
    skate.kill(holder)
    waiting.join()
    assert (tmp_path / "began").exists()


class TestOnASharedCluster:
    @pytest.fixture(autouse=True, scope="class")
    @staticmethod
    def _cluster():
        import torch._dynamo  # noqa: F401

        with skate.init(num_cpus=3, num_gpus=1):
            yield

    def test_a_range_takes_the_cpus_that_are_free(self, fit, caplog):
        holder = skate.remote(num_cpus=1)(type("Holder", (), {})).remote()
        skate.get(holder.__ray_ready__.remote())
        assert fit(lambda: gather(rank()), (1, 8)).return_value == [0, 1]
        assert "There is room for 2 of 8 workers" in caplog.text

    def test_workers_take_the_bundles_that_their_caller_has_for_them(self, tmp_path):
        def run():
            return trainer(tmp_path, lambda: gather(skate.util.get_current_placement_group().id)).fit().return_value

        group = skate.util.placement_group([{"CPU": 1}] * 3)
        task = skate.remote(run).options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
        assert skate.get(task.remote()) == [group.id] * 2
        skate.util.remove_placement_group(group)

    def test_actors_that_hold_every_cpu_can_each_run_a_trainer(self, tmp_path):
        @skate.remote(num_cpus=1)
        class Trial:
            def run(self, name):
                return trainer(tmp_path, lambda: gather(rank()), name=name).fit().return_value

        trials = [Trial.remote() for _ in range(3)]
        skate.get([trial.__ray_ready__.remote() for trial in trials])
        assert skate.get([trial.run.remote(str(n)) for n, trial in enumerate(trials)]) == [[0, 1]] * 3

    def test_a_setup_that_cannot_work_is_explained_and_not_retried(self, fit):
        import torch

        with pytest.raises(TrainingFailedError, match="NCCL needs a GPU for each rank alone"):
            fit(lambda: None, torch_config=TorchConfig(backend="nccl"), max_failures=-1)
        if not torch.cuda.is_available():
            with pytest.raises(TrainingFailedError, match="finds no GPU"):
                fit(lambda: None, 1, use_gpu=True, max_failures=-1)


def test_a_range_of_workers_shrinks_when_a_node_dies_and_grows_when_one_joins(fit):
    import torch._dynamo  # noqa: F401

    class Weather(UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if metrics[0]["epoch"] == 0:
                nodes.remove_node(second, allow_graceful=False)
            if metrics[0]["epoch"] == 2:
                nodes.add_node(num_cpus=1)

    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}) as nodes:
        second = nodes.add_node(num_cpus=1)
        with skate.init(nodes.address):
            options = {"max_failures": 1, "callbacks": [Weather()], "elastic_resize_monitor_interval_s": 0}
            result = fit(lambda: descend(5), (1, 2), **options)
    assert column(result, "epoch") == [0, 1, 2, 3, 4]
    assert column(result, "workers") == [2, 1, 1, 2, 2]


DRIVER = """
import os, sys
import skate
from skate import train

class Die(train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        os.kill(os.getpid(), 9)

def loop():
    train.report({}, train.Checkpoint.from_dict({"epoch": 7}))

skate.init(sys.argv[1])
run = train.RunConfig("run", sys.argv[2], callbacks=[Die()])
train.torch.TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=run).fit()
"""


def loop():
    return train.get_checkpoint().to_dict()


def test_a_killed_driver_leaves_a_started_cluster_free_for_its_run_to_resume(fit, tmp_path):
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 2}) as nodes:
        assert subprocess.run([sys.executable, "-c", DRIVER, nodes.address, tmp_path]).returncode == -9
        with skate.init(nodes.address):
            assert fit(loop).return_value == {"epoch": 7}


def test_ranks_are_numbered_node_by_node(fit):
    def loop():
        context = train.get_context()
        report_files({}, {str(rank()): skate.get_runtime_context().get_node_id()})
        return gather((context.get_node_rank(), context.get_local_rank(), context.get_local_world_size()))

    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}) as nodes:
        other = nodes.add_node(num_cpus=2)
        with skate.init(nodes.address):
            result = fit(loop, 3)
        assert result.return_value == [(0, 0, 1), (1, 0, 2), (1, 1, 2)]
        assert contents(result.checkpoint) == {"0": nodes.head_node.node_id, "1": other.node_id, "2": other.node_id}
