"""How a loader is divided among ranks, and moved to a device."""

from collections import namedtuple

import pytest
import torch
from torch.utils import data

from skate.train.torch import enable_reproducibility, prepare_data_loader, prepare_model
from skate.train.torch._loaders import OnDevice, share


def shares(make, world_size=2):
    return [share(make(), rank, world_size) for rank in range(world_size)]


def items(loader):
    return [item for batch in loader for item in batch.tolist()]


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_get_equally_many_batches_that_cover_the_data(world_size, shuffle):
    loaders = shares(lambda: data.DataLoader(range(31), 4, shuffle=shuffle), world_size)
    assert len({tuple(map(len, loader)) for loader in loaders}) == 1
    assert {item for loader in loaders for item in items(loader)} == set(range(31))
    assert sum(len(items(loader)) for loader in loaders) < 31 + world_size
    first = items(loaders[0])
    assert (first[:-1] == sorted(first[:-1])) != shuffle
    loaders[0].sampler.set_epoch(1)
    assert (items(loaders[0]) != first) == shuffle


def test_the_loaders_options_are_kept():
    (loader, _) = shares(lambda: data.DataLoader(range(10), 2, drop_last=True, collate_fn=sum))
    assert list(loader) == [2, 10]
    assert list(share(data.DataLoader(range(4), batch_size=None), 1, 2)) == [1, 3]


def test_a_sampler_of_the_users_is_divided_rather_than_replaced():
    loaders = shares(lambda: data.DataLoader(range(100), 2, sampler=data.SubsetRandomSampler(range(0, 100, 5))))
    state, epochs = torch.get_rng_state(), []
    for _ in range(2):
        epochs.append([list(loader.sampler) for loader in loaders])
        assert sorted(epochs[-1][0] + epochs[-1][1]) == list(range(0, 100, 5))
    assert epochs[0] != epochs[1]
    assert torch.equal(torch.get_rng_state(), state)
    loaders[0].sampler.set_epoch(1)
    assert list(loaders[0].sampler) == list(loaders[0].sampler) == epochs[1][0]


def test_batches_of_the_users_are_dealt_out_whole():
    loaders = shares(lambda: data.DataLoader(range(6), batch_sampler=[[0], [1, 2], [3, 4, 5]]))
    assert [[batch.tolist() for batch in loader] for loader in loaders] == [[[0], [3, 4, 5]], [[1, 2], [0]]]
    assert list(map(len, loaders)) == [2, 2]


def test_a_loader_that_divides_itself_is_left_alone():
    sampler = data.DistributedSampler(range(4), 2, 0)
    for loader in (data.DataLoader(range(4), sampler=sampler), data.DataLoader(data.ChainDataset([]))):
        assert share(loader, 0, 2) is loader


def test_every_tensor_of_a_batch_is_moved():
    pair = namedtuple("Pair", "x y")
    original = data.DataLoader([{"pair": pair(1.0, [2, 3]), "name": "a"}] * 4, 2)
    loader = OnDevice(original, torch.device("meta"), non_blocking=True)
    batch = next(iter(loader))
    assert (batch["pair"].x.device.type, batch["pair"].y[1].device.type, batch["name"]) == ("meta", "meta", ["a", "a"])
    assert (len(loader), loader.batch_size, loader.dataset) == (2, 2, original.dataset)


def test_outside_a_trainer_a_model_is_only_moved():
    assert prepare_model(torch.nn.Linear(1, 1), torch.device("meta")).weight.device.type == "meta"
    with pytest.raises(ValueError, match="parallel_strategy must be one of"):
        prepare_model(torch.nn.Linear(1, 1), parallel_strategy="zero")
    with pytest.raises(TypeError, match="must be a torch DataLoader"):
        prepare_data_loader([1, 2])


def test_reproducibility_repeats_the_draws(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    draws = [(enable_reproducibility(seed), torch.rand(1).item()) for seed in (1, 1, 2)]
    assert torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    assert draws[0] == draws[1] != draws[2]
