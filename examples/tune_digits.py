"""Tunes a torch classifier of handwritten digits, and lets ASHA stop the poor trials early.

Give a folder to keep the experiment in, and `skate tune report FOLDER/digits` will chart it.
"""

import sys
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from skate import tune
from skate.tune.schedulers import ASHAScheduler
from skate.tune.search import BasicVariantGenerator

TRIALS, EPOCHS = 30, 27


def network(config):
    width = config["width"]
    return torch.nn.Sequential(torch.nn.Linear(64, width), config["activation"](), torch.nn.Linear(width, 10))


def accuracy(model, images, labels):
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item()


def train(config, training, validation):
    torch.manual_seed(0)
    model = network(config)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["rate"], momentum=0.9)
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    images, labels = training
    while True:  # the scheduler ends each trial
        for batch in torch.randperm(len(images)).split(config["batch"]):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(folder, "state.pt"))
            tune.report({"accuracy": accuracy(model, *validation)}, checkpoint=tune.Checkpoint.from_directory(folder))


def main(storage):
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    parts = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).split([1197, 300, 300])
    training, validation, test = ((images[part], labels[part]) for part in parts)

    results = tune.Tuner(
        tune.with_parameters(train, training=training, validation=validation),
        param_space={
            "rate": tune.loguniform(1e-3, 1),
            "width": tune.lograndint(8, 256),
            "batch": tune.choice([32, 64, 128]),
            "activation": tune.choice([torch.nn.ReLU, torch.nn.Tanh]),
        },
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=TRIALS,
            search_alg=BasicVariantGenerator(random_state=0),
            scheduler=ASHAScheduler(max_t=EPOCHS, reduction_factor=3),
        ),
        run_config=tune.RunConfig("digits", storage, checkpoint_config=tune.CheckpointConfig(num_to_keep=1)),
    ).fit()

    best = results.get_best_result()
    model = network(best.config)
    with best.checkpoint.as_directory() as folder:
        model.load_state_dict(torch.load(Path(folder, "state.pt"))["model"])
    epochs = sum(result.metrics["training_iteration"] for result in results)
    print(f"Trained for {epochs} of {TRIALS * EPOCHS} epochs. Test accuracy: {accuracy(model, *test):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
