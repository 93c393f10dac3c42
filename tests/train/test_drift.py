"""Ranks that each train a model of their own by mistake are an error, and those that do so on purpose are not."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

from skate import train
from skate.train._rank import rank_session
from skate.train.torch import prepare_model
from skate.train.torch._drift import PATIENCE_STEPS, DriftCheck, Sample
from skate.train.torch._weights import WeightWatch
from train.training import gather, rank, trainer


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def steps(model, count=7, optimizer=None, before=lambda step: None, after=lambda step: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for step in range(count):
        optimizer.zero_grad()
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(100 * step + rank()))
        (model(x) - x).square().mean().backward()
        before(step)
        optimizer.step()
        after(step)
    return model


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.data)
        tensor.data /= dist.get_world_size()


def by_hand(seed=0):
    net = network(seed)
    steps(net, before=lambda step: average(each.grad for each in net.parameters()))


def local_sgd():
    net = network()
    steps(net, 11, after=lambda step: step % 3 == 2 and average(net.parameters()))


def fused_by_hand():
    average(steps(network()).parameters())


def federated():
    net = network()
    for _ in range(2):
        net.load_state_dict({name: sum(gather(value)) / 2 for name, value in net.state_dict().items()})
        net = steps(copy.deepcopy(net))


def changed_by_rank_zero():
    model = steps(prepare_model(network()))
    if rank() == 0:
        model.module[0].weight.data.zero_()


def with_a_probe():
    model = prepare_model(network())
    steps(model, after=lambda step: steps(nn.Linear(4, 4)))


KEPT = []


def with_living_probes(make=lambda: nn.Linear(4, 4)):
    model = prepare_model(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        steps(model, 1, optimizer)
        KEPT.append(torch.optim.SGD((probe := make()).parameters(), 0.1))
        steps(probe, optimizer=KEPT[-1])
        rank_session().backend.sample_weights()  # as a report does


def second_network(has_new_optimizers=False):
    critic = network(1)
    optimizer = None if has_new_optimizers else torch.optim.SGD(critic.parameters(), 0.1)
    steps(prepare_model(network()), after=lambda step: steps(critic, 1, optimizer))


def second_stage():
    steps(prepare_model(network()))
    optimizer = torch.optim.SGD((student := network(1)).parameters(), 0.1)
    for _ in range(2):
        steps(student, optimizer=optimizer)
        rank_session().backend.sample_weights()


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = prepare_model(network())
    steps(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))


def uneven():
    model = prepare_model(network())
    with model.join():
        steps(model, 3 + 4 * rank())


def inputs_only():
    x = torch.ones(4, requires_grad=True)
    steps(lambda batch: batch * x, optimizer=torch.optim.SGD([x], 0.1))


def fused():
    train.average_weights(gather(steps(network()).state_dict()))


MISTAKES = {
    "not prepared": lambda: steps(network()),
    "one step": lambda: steps(network(), 1),
    "only the loss is averaged": lambda: steps(network(), before=lambda step: average([torch.ones(1)])),
    "the inner module": lambda: steps(prepare_model(network()).module),
    "a part outside": lambda: steps(nn.Sequential(nn.Linear(4, 4), prepare_model(network()))),
    "by hand, from different weights": lambda: by_hand(rank()),
    "second network": second_network,
    "second network with new optimizers": lambda: second_network(True),
    "second stage": second_stage,
}
SOUND = {
    "prepared": lambda: steps(prepare_model(network(rank()))),
    "declared": lambda: steps(prepare_model(network(), parallel_strategy=None)),
    "rank 0 alone": lambda: rank() or steps(network()),
    **{
        each.__name__: each
        for each in (by_hand, local_sgd, fused_by_hand, federated, changed_by_rank_zero, with_a_probe, zero, uneven)
    },
    "living probes": with_living_probes,
    "probes of the same shapes": lambda: with_living_probes(network),
    "inputs only": inputs_only,
    "fused": fused,  # last, since it holds for the rest of the run
}


def judge_each():
    verdicts, backend = {}, rank_session().backend
    for name, case in (MISTAKES | SOUND).items():
        backend._weights = WeightWatch()
        case()
        verdicts[name] = DriftCheck().find(gather(backend.sample_weights()), None)
    return verdicts


@pytest.fixture(scope="module")
def verdicts(shared, tmp_path_factory):
    return trainer(tmp_path_factory.mktemp("runs"), judge_each).fit().return_value


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_is_found(verdicts, case):
    assert "drifted apart" in verdicts[case]


def test_the_error_names_the_model_and_leads_with_its_remedy(verdicts):
    first, remedy, _ = verdicts["second network"].splitlines()
    assert "shapes [(4, 4), (4,), (4, 4), (4,)], which SGD updates at" in first and "test_drift.py:" in first
    assert remedy.startswith("Another model is the same")
    assert verdicts["the inner module"].splitlines()[1].startswith("Call what prepare_model returned")


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_program_passes(verdicts, case):
    assert verdicts[case] is None


def test_the_run_fails_before_a_checkpoint_is_stored_and_is_not_restarted(shared, fit):
    def loop():
        steps(network())
        train.report({})
        train.report({}, None if rank() else train.Checkpoint.from_dict({}))

    with pytest.raises(train.TrainingFailedError, match=r"(?s)drifted apart.*parallel_strategy=None") as caught:
        fit(loop, max_failures=-1)
    assert (len(caught.value.result.metrics_history), caught.value.result.checkpoint) == (1, None)


@pytest.mark.parametrize("stop", [None, {"training_iteration": 1}])
def test_a_run_without_checkpoints_fails_at_its_end(shared, fit, stop):
    with pytest.raises(train.TrainingFailedError, match="drifted apart"):
        fit(lambda: steps(network()) and train.report({}), stop=stop)


def test_when_a_gap_counts():
    def ranks(gap=1.0, **changes):
        first = Sample(size=1, steps=9, at_start=[[0.0]], in_training=None, now=[[1.0]], trail=[1])
        samples = first, dataclasses.replace(first, now=[[1.0 + gap]], trail=[2])
        return [{0: dataclasses.replace(sample, **changes)} for sample in samples]

    assert not DriftCheck().find(ranks(), [None, None])
    assert DriftCheck().find(ranks(steps=PATIENCE_STEPS), [None, None])
    assert DriftCheck().find(ranks(), [["model.pt"], ["model.pt"]])
    assert not DriftCheck().find(ranks(gap=1e-6), None)
    check = DriftCheck()
    assert not check.find(ranks(), [["model-0.pt"], ["model-1.pt"]])
    assert not check.find(ranks(), None)
