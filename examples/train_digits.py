"""Train a classifier of handwritten digits on two workers. After a crash, it would go on from its last epoch."""

import os
import tempfile

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skate
from skate import train
from skate.train.torch import TorchTrainer, get_device, prepare_data_loader, prepare_model

pixels, digits = load_digits(return_X_y=True)
x_train, x_valid, y_train, y_valid = train_test_split(
    torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits), random_state=0
)


def classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def accuracy(net: nn.Module, device: torch.device) -> float:
    with torch.no_grad():
        return (net(x_valid.to(device)).argmax(1).cpu() == y_valid).float().mean().item()


def load(checkpoint: train.Checkpoint) -> dict:
    with checkpoint.as_directory() as folder:
        return torch.load(os.path.join(folder, "state.pt"), map_location="cpu")


def train_loop(config: dict) -> None:
    """Each worker runs this."""
    torch.manual_seed(0)
    net = classifier()
    model = prepare_model(net)  # averages the workers' gradients
    loader = prepare_data_loader(DataLoader(TensorDataset(x_train, y_train), batch_size=32, shuffle=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])

    first_epoch = 0
    if checkpoint := train.get_checkpoint():
        state = load(checkpoint)
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1

    for epoch in range(first_epoch, config["epochs"]):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

        with tempfile.TemporaryDirectory() as folder:
            if train.get_context().get_world_rank() == 0:  # the others have the same weights
                state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
                torch.save(state, os.path.join(folder, "state.pt"))
            train.report({"accuracy": accuracy(net, get_device())}, train.Checkpoint.from_directory(folder))


skate.init(num_cpus=2)

with tempfile.TemporaryDirectory() as storage:  # name a lasting folder, and a killed run resumes when started again
    result = TorchTrainer(
        train_loop,
        train_loop_config={"lr": 0.01, "epochs": 15},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="digits",
            storage_path=storage,
            checkpoint_config=train.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="accuracy"),
            failure_config=train.FailureConfig(max_failures=3),
        ),
    ).fit()

    best = classifier()
    best.load_state_dict(load(result.get_best_checkpoint("accuracy", "max"))["net"])
    print(f"The best of {len(result.metrics_history)} epochs gets {accuracy(best, torch.device('cpu')):.1%} right")
