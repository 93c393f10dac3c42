"""Small programs, one for each stored format. `python tests/formats/stored.py FOLDER` writes what they store.

`1/` is what they wrote with each format's first version. It is never made again: a new version gets a new folder.
"""

import contextlib
import sys
from pathlib import Path

import pandas as pd
import torch

import skate
from skate import fleet, rl, train, tune
from skate._jobs.details import JobDetails, JobStatus
from skate._jobs.history import History
from skate.tune.schedulers import ASHAScheduler
from skate.util import sgd


class Counting(tune.Trainable):
    def setup(self, config):
        self.total = 0

    def step(self):
        self.total += self.config["step"]
        return {"total": self.total}

    def save_checkpoint(self, folder):
        return {"total": self.total}

    def load_checkpoint(self, state):
        self.total = state["total"]


def objective(config):
    tune.report({"loss": config["x"] ** 2}, checkpoint=tune.Checkpoint.from_dict({"x": config["x"]}))


def loop():
    epoch = (checkpoint.to_dict()["epoch"] if (checkpoint := train.get_checkpoint()) else 0) + 1
    train.report({"epoch": epoch}, train.Checkpoint.from_dict({"epoch": epoch}))


def trainer(folder):
    return train.torch.TorchTrainer(loop, run_config=train.RunConfig("run", folder, verbose=0))


class Operator(sgd.TrainingOperator):
    def setup(self, config):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(model.weight, config["weight"])
        self.register(models=model, optimizers=torch.optim.SGD(model.parameters(), lr=0.1))


SALES = pd.DataFrame({"unique_id": "007", "ds": pd.date_range("2024-01-31", periods=12, freq="ME"), "y": [1, 2, 3] * 4})
FLEET = {"models": "seasonal_naive", "season": 3, "progress": False}


def write(folder):
    with contextlib.closing(History(str(folder / "jobs.sqlite"))) as history:
        history.add(JobDetails(submission_id="nightly", entrypoint="python main.py", status=JobStatus.SUCCEEDED))
    trainer(folder).fit()
    goal = tune.TuneConfig(metric="loss", mode="min", scheduler=ASHAScheduler())
    run = tune.RunConfig("experiment", folder, verbose=0)
    tune.Tuner(objective, param_space={"x": tune.grid_search([2, 3])}, tune_config=goal, run_config=run).fit()
    (counting := Counting({"step": 5})).train()
    counting.save(folder / "trainable")
    sgd.TorchTrainer(training_operator_cls=Operator, config={"weight": 7}).save(folder / "sgd.pt")
    config = rl.PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=0)
    config.training(train_batch_size=32, num_epochs=1, model={"fcnet_hiddens": [2]})
    with config.build_algo() as algorithm:
        algorithm.train()
        algorithm.save(folder / "algorithm")
    fleet.fit(SALES, folder / "fleet", **FLEET)
    for path in folder.rglob("events.out.*"):  # TensorBoard's format, in files that are named for this machine
        path.unlink()


if __name__ == "__main__":
    with skate.init(num_cpus=2):
        write(Path(sys.argv[1]))
