"""What the training functions of these tests share."""

import os
import signal
import tempfile
from dataclasses import fields
from pathlib import Path

from skate import train
from skate.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from skate.train.torch import TorchTrainer


def trainer(folder, function, num_workers=2, *, max_failures=0, **options):
    """Each option goes to whichever of the three classes takes it."""

    def taken_by(kind):
        return {field.name: options.pop(field.name) for field in fields(kind) if field.name in options}

    defaults = {"name": "run", "storage_path": folder, "verbose": 0, "failure_config": FailureConfig(max_failures)}
    scaling, run = ScalingConfig(num_workers=num_workers, **taken_by(ScalingConfig)), taken_by(RunConfig)
    return TorchTrainer(function, scaling_config=scaling, run_config=RunConfig(**defaults | run), **options)


def rank():
    return train.get_context().get_world_rank()


def gather(value):
    import torch.distributed as dist

    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def report_files(metrics, files, name=None):
    with tempfile.TemporaryDirectory() as folder:
        for path, text in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text)
        train.report(metrics, Checkpoint.from_directory(folder), name)


def contents(checkpoint):
    with checkpoint.as_directory() as folder:
        return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def first_time(marker):
    """True for the first process that asks."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def descend(epochs, interrupt=lambda epoch, step: None):
    """A loop that checkpoints its position. It returns its weights and the epoch at which it began."""
    import torch

    torch.manual_seed(0)
    dataset = torch.utils.data.TensorDataset(torch.randn(24, 3), torch.randn(24, 1))
    loader = train.torch.prepare_data_loader(torch.utils.data.DataLoader(dataset, 4, shuffle=True))
    net = torch.nn.Linear(3, 1)
    optimizer, first = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9), 0
    if checkpoint := train.get_checkpoint():
        state = checkpoint.to_dict()
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"] + 1
    model = train.torch.prepare_model(net)
    for epoch in range(first, epochs):
        if model is not net:
            loader.sampler.set_epoch(epoch)
        for step, (x, y) in enumerate(loader):
            interrupt(epoch, step)
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        train.report({"epoch": epoch, "workers": train.get_context().get_world_size()}, Checkpoint.from_dict(state))
    return net.weight.tolist(), first


def column(result, name):
    return [row[name] for row in result.metrics_history]
