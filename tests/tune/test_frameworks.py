"""Tune with trainers, Lightning and Hugging Face, on two CPUs."""

import sys
from pathlib import Path

import pytest

import skate
from skate import train, tune
from skate.train.torch import TorchTrainer
from skate.tune.integration.ray_train import TuneReportCallback
from skate.tune.schedulers import ASHAScheduler
from support import run_script, until


def loop(config):
    import torch

    for step in range(3):
        total = torch.tensor(config["x"] * config["scale"])
        torch.distributed.all_reduce(total)
        train.report({"total": total}, checkpoint=train.Checkpoint.from_dict({"step": step}))


@pytest.mark.usefixtures("shared_cluster")
class TestOnOneCluster:
    def test_a_trainer_is_a_trainable(self, fit):
        trainer = TorchTrainer(loop, train_loop_config={"x": 0, "scale": 10})
        space = {
            "train_loop_config": {"x": tune.grid_search([3, 1])},
            "scaling_config": train.ScalingConfig(num_workers=tune.sample_from(lambda spec: 2)),
        }
        grid = fit(trainer, space, scheduler=ASHAScheduler(), metric="total", mode="max")
        assert not grid.errors
        assert [(each.metrics["total"], each.checkpoint.to_dict()["step"]) for each in grid] == [(60, 2), (20, 0)]
        until(lambda: skate.available_resources().get("CPU") == 2)

    def test_a_tuned_trainers_retention_follows_the_sweep(self, tmp_path):
        def dip():
            for loss in (3, 1, 2, 4):
                train.report({"loss": loss}, train.Checkpoint.from_dict({}))

        run = train.RunConfig(storage_path=tmp_path, verbose=0, checkpoint_config=train.CheckpointConfig(1, "loss"))
        goal = tune.TuneConfig(metric="loss", mode="min")
        (result,) = tune.Tuner(TorchTrainer(dip, run_config=run), tune_config=goal).fit()
        assert [metrics["loss"] for _, metrics in result.best_checkpoints] == [1, 4], result.error

    def test_trainers_inside_trials_that_hold_every_cpu_do_not_deadlock(self, fit, tmp_path):
        def trainable(config):
            run = train.RunConfig(storage_path=tmp_path, callbacks=[TuneReportCallback()], verbose=0)
            scaling = train.ScalingConfig(num_workers=2)
            TorchTrainer(loop, train_loop_config=config, scaling_config=scaling, run_config=run).fit()

        grid = fit(trainable, {"x": tune.grid_search([1, 2]), "scale": 1})
        assert [result.metrics.get("total") for result in grid] == [2, 4], grid.errors
        assert train.Checkpoint(grid[0].metrics["checkpoint_path"]).to_dict() == {"step": 2}

    def test_lightnings_callbacks_report_after_each_real_validation(self, fit):
        def trainable(config):
            import importlib

            import torch

            from skate.tune.integration.pytorch_lightning import TuneReportCallback, TuneReportCheckpointCallback

            lightning = importlib.import_module(config["package"])

            class Model(lightning.LightningModule):
                def __init__(self):
                    super().__init__()
                    self.weight = torch.nn.Parameter(torch.tensor(4.0))

                def training_step(self, batch):
                    return self.weight

                def validation_step(self, batch):
                    self.log("val/weight", self.weight, batch_size=1)

                def configure_optimizers(self):
                    return torch.optim.SGD(self.parameters(), lr=1)

            if config["package"] == "pytorch_lightning":
                callback = TuneReportCallback("val/weight")
            else:
                callback = TuneReportCheckpointCallback({"loss": "val/weight"}, filename="model.ckpt")
            quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
            data = torch.utils.data.DataLoader([0])
            lightning.Trainer(max_epochs=5, callbacks=[callback], **quiet).fit(Model(), data, data)

        space = {"package": tune.grid_search(["lightning", "pytorch_lightning"])}
        new, old = fit(trainable, space, stop={"training_iteration": 3}, reuse_actors=True, max_concurrent_trials=1)
        assert (new.error, old.error) == (None, None)
        assert new.metrics_dataframe["loss"].tolist() == old.metrics_dataframe["val/weight"].tolist() == [3, 2, 1]
        assert Path(new.checkpoint.path, "model.ckpt").exists() and old.checkpoint is None


HUGGING_FACE = """
import os
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from transformers import Trainer, TrainingArguments

class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, labels):
        return {"loss": (self.slope * x - labels).square().mean()}

data = [{"x": x / 8, "labels": x / 4} for x in range(8)]
arguments = TrainingArguments(
    "out", eval_strategy="epoch", save_strategy="epoch", num_train_epochs=3, report_to="none", disable_tqdm=True
)
best = Trainer(model_init=Line, args=arguments, train_dataset=data, eval_dataset=data).hyperparameter_search(
    hp_space=lambda trial: {"learning_rate": tune.grid_search([1e-4, 0.5])},
    backend="ray",
    n_trials=1,
    scheduler=ASHAScheduler(metric="objective", mode="min"),
    storage_path=os.getcwd(),
)
print(best.hyperparameters, best.objective < 0.5, best.run_summary.get_last_checkpoint() is not None)
"""


def test_hugging_faces_search_runs_unchanged(tmp_path):
    pytest.importorskip("transformers", "5")  # older ones call a function that `datasets` has dropped
    command = (sys.executable, "-m", "skate", "run")
    result = run_script(tmp_path, HUGGING_FACE, command=command, env={"HF_HUB_OFFLINE": "1"})
    assert "{'learning_rate': 0.5} True True" in result.stdout
