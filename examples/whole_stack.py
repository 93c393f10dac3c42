"""Real data through every library: load it, tune a network, train it on two workers, serve it and query it.

The data are the breast masses measured by Wolberg, Street and Mangasarian, from scikit-learn. It runs on whichever
cluster `skate.init()` finds: this machine, the one that SKATE_ADDRESS names, or with SKATE_ENGINE=ray, one of Ray's.
"""

import json
import tempfile
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from starlette.requests import Request

import skate
from skate import data, serve, train, tune
from skate.data.preprocessors import Chain, Concatenator, StandardScaler


def network(config: dict[str, Any]) -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(30, config["width"]), torch.nn.ReLU(), torch.nn.Linear(config["width"], 2)
    )


def learn(model: torch.nn.Module, batches: Iterable[dict[str, torch.Tensor]], lr: float) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(5):
        for batch in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["target"]).backward()
            optimizer.step()


def trial(config: dict[str, Any], fitting: data.Dataset, checking: data.Dataset) -> dict[str, float]:
    learn(model := network(config), fitting.iter_torch_batches(batch_size=32), config["lr"])
    (batch,) = checking.iter_torch_batches(batch_size=1000)
    return {"loss": torch.nn.functional.cross_entropy(model(batch["x"]), batch["target"]).item()}


def train_on_each_worker(config: dict[str, Any]) -> None:
    model, shard = network(config), train.get_dataset_shard("train")
    learn(train.torch.prepare_model(model), shard.iter_torch_batches(batch_size=16), config["lr"])
    train.report({}, train.Checkpoint.from_dict(model.state_dict()))


@serve.deployment
class Diagnosis:
    def __init__(self, prepare: Chain, config: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
        self.prepare, self.model = prepare, network(config)
        self.model.load_state_dict(weights)

    async def __call__(self, request: Request) -> list[int]:
        columns = {name: np.array(values) for name, values in (await request.json()).items()}
        return self.model(torch.tensor(self.prepare.transform_batch(columns)["x"])).argmax(1).tolist()


def main(folder: Path) -> None:
    load_breast_cancer(as_frame=True).frame.to_csv(folder / "masses.csv", index=False)
    known, unseen = data.read_csv(f"local://{folder}/masses.csv").train_test_split(0.2, shuffle=True, seed=0)
    names = [name for name in known.columns() if name != "target"]
    prepare = Chain(StandardScaler(names), Concatenator(names, "x", dtype=np.float32))
    known = prepare.fit_transform(known).materialize()
    print(f"Loaded {known.count() + unseen.count()} rows on {len(skate.nodes())} nodes")

    fitting, checking = known.train_test_split(0.25)
    best = (
        tune.Tuner(
            tune.with_parameters(trial, fitting=fitting, checking=checking),
            param_space={"lr": tune.grid_search([0.001, 0.1]), "width": tune.grid_search([4, 32])},
            tune_config=tune.TuneConfig(metric="loss", mode="min"),
            run_config=tune.RunConfig("search", folder, verbose=0),
        )
        .fit()
        .get_best_result()
    )
    print(f"The best of 4 trials has {best.config}")

    trained = train.torch.TorchTrainer(
        train_on_each_worker,
        train_loop_config=best.config,
        datasets={"train": known},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig("final", folder, verbose=0),
    ).fit()

    serve.run(Diagnosis.bind(prepare, best.config, trained.checkpoint.to_dict()), port=0)
    try:
        cases = unseen.to_pandas()
        with urllib.request.urlopen(serve.get_url(), json.dumps(cases[names].to_dict("list")).encode()) as reply:
            print(
                f"Over HTTP, {(cases['target'] == json.load(reply)).mean():.1%} of {len(cases)} unseen cases are right"
            )
    finally:
        serve.shutdown()


if __name__ == "__main__":
    with skate.init(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
