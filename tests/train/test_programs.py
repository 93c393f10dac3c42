"""The examples, the benchmark and programs written for Ray run as a user would run them."""

import re
import sys

import pytest

from support import output_of, run_script


@pytest.mark.parametrize(
    ("example", "accuracies"),
    [
        ("train_digits", [(94, 100)]),
        ("parameter_server", [(92, 100), (92, 100)]),
        ("model_fusion", [(0, 75), (0, 75), (80, 100)]),
    ],
)
def test_the_example_learns_the_digits(example, accuracies):
    found = re.findall(r"([\d.]+)% right", output := output_of(f"examples/{example}.py"))
    assert all(least <= float(each) <= most for each, (least, most) in zip(found, accuracies, strict=True)), output


def test_the_benchmark_measures_every_side(sandboxed):
    table = output_of("benchmarks/train.py", "--rounds=1", "--steps=2")
    assert len(re.findall(r"^\| \w.*\dx \|$", table, re.MULTILINE)) == 3


def test_rays_names_old_and_new_lead_to_the_trainers(tmp_path):
    program = """
        import ray
        import torch
        from ray.air import Checkpoint, session
        from ray.air.config import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        from ray.util.sgd.torch import TrainingOperator

        def loop():
            model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
            checkpoint = Checkpoint.from_dict(model.module.state_dict())
            session.report({"size": session.get_world_size()}, checkpoint=checkpoint)

        ray.init(num_cpus=2)
        scaling = ScalingConfig(num_workers=2, trainer_resources={"CPU": 0})
        result = TorchTrainer(loop, scaling_config=scaling, run_config=RunConfig(local_dir="runs")).fit()
        print(result.metrics, sorted(result.checkpoint.to_dict()))

        operator = TrainingOperator.from_creators(
            lambda config: torch.nn.Linear(1, 1),
            lambda model, config: torch.optim.SGD(model.parameters()),
            lambda config: torch.utils.data.DataLoader([(torch.ones(1), torch.ones(1))] * 6),
            torch.nn.MSELoss,
        )
        trainer = ray.util.sgd.TorchTrainer(training_operator_cls=operator, num_workers=2)
        print(trainer.train()["num_samples"], ray.util.client.ray.is_connected())
    """
    result = run_script(tmp_path, program, command=(sys.executable, "-m", "skate", "run"))
    assert result.stdout == "{'size': 2} ['bias', 'weight']\n6 False\n"


def test_only_the_first_cause_of_a_failure_is_printed(tmp_path):
    program = """
        import skate
        from skate import train

        class Count(train.UserCallback):
            def after_exception(self, run_context, worker_exceptions):
                print(len(worker_exceptions))

        def loop():
            train.collective.barrier()
            raise KeyError("on every rank")

        skate.init(num_cpus=2)
        scaling = train.ScalingConfig(num_workers=2)
        run = train.RunConfig(storage_path="runs", callbacks=[Count()], failure_config=train.FailureConfig(1))
        train.torch.TorchTrainer(loop, scaling_config=scaling, run_config=run).fit()
    """
    result = run_script(tmp_path, program, check=False)
    assert result.stdout.split() == ["1", "1"]
    assert "Unhandled error" not in result.stderr


def test_star_imports_hide_no_library():
    names = {}
    for module in ("skate.train", "skate.train.torch", "skate.train.huggingface", "skate.util.sgd"):
        exec(f"from {module} import *", names)
    assert not set(names) & {"torch", "transformers", "lightning"}


def test_the_driver_needs_no_torch(tmp_path):
    modules = "skate.train, skate.train.torch, skate.air, skate.util.sgd"
    loaded = run_script(tmp_path, f"import sys, {modules}; from skate.train import *; print(*sys.modules)").stdout
    assert not set(loaded.split()) & {"torch", "numpy", "pandas", "pyarrow", "rich", "skate.tune"}


def test_without_torch_the_error_gives_the_install_command(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    program = """
        from skate.train import FailureConfig, RunConfig
        from skate.train.torch import TorchTrainer

        TorchTrainer(lambda: None, run_config=RunConfig(storage_path="runs", failure_config=FailureConfig(-1))).fit()
    """
    assert "Run `pip install torch`" in run_script(tmp_path, program, check=False).stderr.splitlines()[-1]
