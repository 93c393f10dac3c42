"""How a loader is divided among ranks, shuffled, and moved to a device."""

import dataclasses
import itertools
import random
import threading
from collections import namedtuple
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

from skate import train
from skate.train.torch import _loaders, enable_reproducibility, prepare_data_loader, prepare_model
from skate.train.torch._dealing import Dealer, digest
from skate.train.torch._epochs import Place
from train.training import column, die, first_time, gather, rank, trainer


def items(loader):
    return [item for batch in loader for item in batch.tolist()]


def trained_on(loader, model):
    return [item for batch in loader for item in (model(torch.ones(1)).backward(), batch.tolist())[1]]


def step_alone():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step()


def prepared(*args, **options):
    return prepare_data_loader(data.DataLoader(*args, **options))


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_ranks_get_equally_many_batches_and_a_sample_twice_only_if_they_must(ranks, size):
    for total, pads, drop_last in itertools.product(range(45), [False, True], [False, True]):
        dealers = [Dealer(each, ranks, size, drop_last) for each in range(ranks)]
        shares = [list(dealer.batches(range(total), pads.__bool__)) for dealer in dealers]
        assert {len(share) for share in shares} == {dealers[0].count_batches(total)}
        assert all(0 < len(batch) <= size for share in shares for batch in share)
        dealt = sorted(item for share in shares for batch in share for item in batch)
        if drop_last:
            assert {len(batch) for share in shares for batch in share} <= {size}
            continue
        assert [sum(map(len, share)) for share in shares] == [each.count_items(total, pads) for each in dealers]
        assert set(dealt) == set(range(total)) and len(dealt) < total + ranks
        if pads:
            assert len({tuple(map(len, share)) for share in shares}) == 1
        elif size > 1 and total >= ranks:
            assert dealt == list(range(total))
            if size > 2 and ranks < total % (size * ranks) < total:
                assert min(len(batch) for share in shares for batch in share) > 1


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(self.generator.permutation(40).tolist())


class GlobalGenerator(OwnGenerator):
    def __iter__(self):
        return iter(random.sample(range(40), 40))


class Numbers(data.IterableDataset):
    def __init__(self, make=lambda: range(200)):
        self.make = make

    def __len__(self):
        return 200

    def __iter__(self):
        worker = data.get_worker_info()
        return itertools.islice(self.make(), *((worker.id, None, worker.num_workers) if worker else (None,)))


def shuffled():
    return np.random.permutation(200).tolist()


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
SHUFFLING = {
    "shuffle": lambda: prepared(range(40), 4, shuffle=True),
    "workers": lambda: prepared(range(40), 4, shuffle=True, **PERSISTENT),
    "generator": lambda: prepared(range(40), 4, shuffle=True, generator=torch.Generator().manual_seed(rank())),
    "subset": lambda: prepared(range(99), 4, sampler=data.SubsetRandomSampler(random.sample(range(40), 40))),
    "weights": lambda: prepared(range(40), 4, sampler=data.WeightedRandomSampler([1] * 40, 40, replacement=False)),
    "own generator": lambda: prepared(range(40), 4, sampler=OwnGenerator()),
    "global generator": lambda: prepared(range(40), 4, sampler=GlobalGenerator()),
    "batch sampler": lambda: prepared(range(40), batch_sampler=data.BatchSampler(OwnGenerator(), 4, False)),
    "own shard": lambda: prepared(range(40), 4, sampler=data.SubsetRandomSampler(range(rank(), 40, 2))),
    "distributed": lambda: prepared(range(40), 4, sampler=data.DistributedSampler(range(40))),
    "prepared twice": lambda: prepare_data_loader(prepared(range(40), 4, shuffle=True)),
    "stream": lambda: prepared(Numbers(shuffled), 4),
    "stream with workers": lambda: prepared(Numbers(shuffled), 4, **PERSISTENT),
}


def three_epochs_of_each():
    orders, model = {}, prepare_model(torch.nn.Linear(1, 1))
    for name, make in SHUFFLING.items():
        loader, epochs = make(), []
        for epoch in range(3):
            if rank() == 0:
                next(iter(loader))  # as if to log some samples
                items(loader)  # or to count the classes
                for _ in range(epoch):  # or to fit a probe
                    items(loader), step_alone()
            if epoch == 2:
                gather(None)
            epochs.append(trained_on(loader, model))
        loader.sampler.set_epoch(7)
        if rank() == 0:
            items(loader)
        orders[name] = gather((len(loader), [*epochs, items(loader)]))
    return orders


@pytest.fixture(scope="module")
def orders(shared, tmp_path_factory):
    return trainer(tmp_path_factory.mktemp("runs"), three_epochs_of_each).fit().return_value


@pytest.mark.parametrize("kind", SHUFFLING)
def test_unseeded_ranks_share_out_each_epoch_in_a_new_order(orders, kind):
    total = 200 if "stream" in kind else 40
    (length, first), (other_length, second) = orders[kind]
    assert length == other_length == total // 8
    for one, other in zip(first, second, strict=True):
        assert (len(one), sorted(one + other)) == (total // 2, list(range(total)))
    assert len(set(map(tuple, first))) == len(set(map(tuple, second))) == 4


def test_passes_without_steps_cover_every_sample_in_new_orders_whoever_reads_alone(shared, fit):
    def loop():
        loader, seen = prepared(range(40), 4, shuffle=True), []
        for epoch in range(4):
            if rank() == epoch % 2:
                with torch.set_grad_enabled(epoch < 2):
                    items(loader)
            seen.append(gather(items(loader)))
        return seen

    seen = fit(loop).return_value
    assert [sorted(one + other) for one, other in seen] == [list(range(40))] * 4
    assert len({tuple(order) for both in seen for order in both}) == 8


def test_an_unshuffled_pass_is_padded_if_it_trains(shared, fit):
    def loop():
        model, sizes = prepare_model(torch.nn.BatchNorm1d(1)), []
        for total in (11, 19):
            sizes.append([])
            for x in prepared(torch.randn(total, 1), 4):
                model(x).sum().backward()
                sizes[-1].append(len(x))
        return gather(sizes), gather(items(prepared(range(19), 4)))

    sizes, scored = fit(loop).return_value
    assert sizes == [[[3, 3], [4, 4, 2]]] * 2
    assert sorted(itertools.chain(*scored)) == list(range(19))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_order_follows_the_seed_and_set_epoch(shared, fit, ranks):
    def order(seed, **options):
        loader = prepared(range(40), 4, shuffle=True, **options)
        torch.manual_seed(seed + rank())
        return items(loader)

    def loop():
        assert order(1) == order(1) != order(2)
        own = [order(n, generator=torch.Generator().manual_seed(seed)) for n, seed in enumerate([5, 5, 6])]
        assert own[0] == own[1] != own[2]
        first, second = (prepared(range(40), 4, shuffle=True) for _ in range(2))
        assert any(a.tolist() != b.tolist() for a, b in zip(first, second, strict=True))
        assert any(a.tolist() != b.tolist() for a, b in zip(first, first, strict=True))
        assert next(iter(first)).tolist() != next(iter(first)).tolist()
        chosen = [(first.sampler.set_epoch(epoch), items(first))[1] for epoch in (3, 4, 3)]
        step_alone(), gather(None)
        assert chosen[0] == chosen[2] != chosen[1] == items(first)
        for options in ({}, {"sampler": [1, 2]}, {"batch_sampler": [[1], [2]]}, {"sampler": OwnGenerator()}):
            prepared(range(40), **options).sampler.set_epoch(1)
        sampler = data.DistributedSampler(range(40))
        loader = prepared(range(40), 4, sampler=sampler)
        for epoch in (0, 0, 5):
            sampler.set_epoch(epoch)
            assert (items(loader), sampler.epoch, loader.sampler) == (list(sampler), epoch, sampler)

    fit(loop, ranks)


def test_a_restarted_run_goes_on_with_the_orders_that_it_would_have_had(shared, fit, tmp_path):
    def loop(config):
        loader = prepared(range(40), 4, shuffle=True)
        next(iter(loader)), items(loader)
        model, checkpoint = prepare_model(torch.nn.Linear(1, 1)), train.get_checkpoint()
        for epoch in range(checkpoint.to_dict()["epoch"] + 1 if checkpoint else 0, 3):
            train.report({"order": trained_on(loader, model) + trained_on(loader, model)})
            if (epoch, rank()) == (1, 1) and first_time(config["marker"]):
                die()
            train.report({"order": None}, train.Checkpoint.from_dict({"epoch": epoch}))
            next(iter(loader))

    options = {"train_loop_config": {"marker": tmp_path / "failed"}, "max_failures": 1}
    shaken, steady = (column(fit(loop, storage_path=tmp_path / each, **options), "order") for each in "ab")
    assert shaken == steady
    assert len(set(map(tuple, steady[::2]))) == 3


def test_what_is_divided_and_what_is_left_alone(shared, fit):
    class Doubling(data.DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    def both(loader):
        return gather(items(loader))

    def limit(worker):
        data.get_worker_info().dataset.make = lambda: range(4)

    def loop():
        assert both(prepared(range(9), 4)) == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]
        loader = prepared(range(9), 4, shuffle=True)
        assert list(map(len, both(loader))) == [5, 5]
        with torch.no_grad():
            assert sorted(itertools.chain(*both(loader))) == list(range(9))
        assert gather(list(prepared(range(10), 2, drop_last=True, collate_fn=sum))) == [[2, 10], [4, 12]]
        assert gather(list(prepared(range(4), None))) == [[0, 2], [1, 3]]
        assert both(prepared(range(6), batch_sampler=[[0], [1, 2], [3, 4, 5]])) == [[0, 3, 4, 5], [1, 2, 0]]
        assert both(prepared(range(6), sampler=iter([5, 4, 3, 2]))) == [[5, 3], [4, 2]]
        assert both(prepared(range(6), sampler=range(rank(), 6, 2))) == [[0, 2, 4], [1, 3, 5]]
        assert list(map(len, both(prepared(range(4 + rank()), shuffle=True)))) == [4, 5]
        undivided = prepare_data_loader(data.DataLoader(range(2)), add_dist_sampler=False)
        assert (both(undivided), both(prepare_data_loader(undivided))) == ([[0, 1]] * 2, [[0], [1]])
        for dataset in (range(4), Numbers(lambda: range(4))):
            assert both(prepare_data_loader(Doubling(dataset))) == [[0, 4], [2, 6]]
        assert len(next(iter(prepared(range(4), 3, sampler=data.RandomSampler(range(4), True, 10**12))))) == 3

        same, own = iter(range(200)), iter(range(rank(), 200, 2))  # which can be read only once
        halves = [list(range(0, 200, 2)), list(range(1, 200, 2))]
        assert both(prepared(Numbers(lambda: same), 8)) == both(prepared(Numbers(lambda: own), 8)) == halves
        loader = prepared(Numbers(lambda: range(rank(), 200, 2)), 8, num_workers=2)
        assert items(loader) == items(loader) and list(map(sorted, both(loader))) == halves
        assert both(prepared(Numbers(), num_workers=1, worker_init_fn=limit)) == [[0, 2], [1, 3]]
        assert gather(next(iter(prepared(Numbers(itertools.count), None)))) == [0, 1]
        with pytest.raises(ValueError, match="same items in different orders"):
            prepared(Numbers(lambda: random.Random(rank()).sample(range(40), 40)), 4)

    fit(loop)


def test_a_shard_of_the_trainers_is_not_divided_again(shared, fit):
    def loop():
        own, whole = map(train.get_dataset_shard, ["own", "whole"])
        tensors = [batch.item() for (batch,) in prepared(data.TensorDataset(own))]
        return gather((items(prepared(own)), tensors, items(prepared(whole))))

    datasets = {"own": torch.arange(4), "whole": [0, 1, 2, 3]}
    result = fit(loop, datasets=datasets, dataset_config=train.DataConfig(["own"]))
    assert result.return_value == [([0, 2],) * 3, ([1, 3],) * 3]


def test_an_order_may_be_larger_than_the_store_takes_at_once(shared, fit):
    def loop():
        peers, store = _loaders.Peers(session := _loaders.rank_session()), session.backend.store
        keys = gather(store.num_keys())
        length = len(peers.from_rank_zero("order", lambda: bytes(9 * 2**20)))
        return gather(length), store.num_keys() - min(keys)

    assert fit(loop, 3).return_value == ([9 * 2**20] * 3, 0)


def test_the_first_rank_at_a_place_decides_and_old_places_are_forgotten(shared, fit):
    def loop():
        agree = _loaders.Agreement("loader")
        return [agree(Place(0, 0, exchanges), count) for count, exchanges in enumerate([0, 0, 10**6, 0])]

    assert fit(loop, 1).return_value == [0, 0, 2, 3]


def test_a_rank_that_prepares_a_shuffling_loader_alone_is_named(shared, fit):
    with pytest.raises(train.TrainingFailedError, match=r"rank 1: waits in prepare_data_loader\(\)"):
        fit(lambda: rank() and prepared(range(4), shuffle=True))


def test_outside_a_trainer_a_loader_shuffles_and_its_sampler_can_be_changed():
    loader = prepared(range(40), 4, sampler=data.WeightedRandomSampler([1.0] * 40, 40))
    assert items(loader) != items(loader)
    short = prepared(range(8), 6, shuffle=True)
    looks = [tuple(next(iter(short)).tolist()) for _ in range(3)]
    assert (len(set(looks)), set(map(len, looks)), sorted(items(short))) == (3, {6}, list(range(8)))
    loader.sampler.weights = torch.eye(40)[3]
    assert set(items(loader)) == {3}


def test_items_are_compared_by_value():
    def item(number):
        return {"x": torch.arange(4.0)[::2] + number, "y": SimpleNamespace(z=np.ones(2), n=np.int64(1)), "s": "a"}

    assert digest(item(1)) == digest(item(1)) != digest(item(2))
    assert digest(torch.tensor(1).bfloat16()) == digest(torch.tensor(1).bfloat16())
    assert digest(lock := threading.Lock()) != digest(lock)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


def containers():
    """Batches of each kind, with how to get at their tensor."""
    from transformers import BatchEncoding

    x = torch.ones(2)
    return [
        (MappingProxyType({"x": [x]}), lambda batch: batch["x"][0]),
        ({"pair": namedtuple("Pair", "x y")(x, "text")}, lambda batch: batch["pair"].x),
        (Record((x,)), lambda batch: batch.x[0]),
        (SimpleNamespace(x=x), lambda batch: batch.x),
        (BatchEncoding({"x": x}), lambda batch: batch.x),
        (pack_sequence([x]), lambda batch: batch.data),
    ]


def test_every_tensor_of_a_batch_is_moved():
    batches, getters = zip(*containers(), strict=True)
    original = data.DataLoader(batches, None, collate_fn=lambda batch: batch)
    moved = list(loader := _loaders.prepare(original, True, torch.device("meta"), non_blocking=True))
    assert [get(batch).device.type for get, batch in zip(getters, moved, strict=True)] == ["meta"] * len(batches)
    assert list(map(type, moved)) == list(map(type, batches))
    assert (moved[-1].batch_sizes.device.type, batches[2].x[0].device.type) == ("cpu", "cpu")
    assert (len(loader), loader.dataset) == (len(batches), batches)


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
