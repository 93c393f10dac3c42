"""Averaging in shared memory gives what one process gives, and what stock DDP gives over Gloo."""

import contextlib
import copy
import gc
import inspect
import io
import os

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import skate.train
from skate.train.torch import TorchConfig, _averaging, _mesh, prepare_model
from train.training import gather, rank, trainer

STEPS = 4
TINY_BUCKETS = {"bucket_cap_mb": 0.0002}


def layers(*extra):
    return nn.Sequential(nn.Linear(5, 37), *extra, nn.Tanh(), nn.Linear(37, 11), nn.Tanh(), nn.Linear(11, 1))


class Branches(nn.Module):
    """Which branch is used may depend on the rank and the step. The last never is."""

    def __init__(self, choose):
        super().__init__()
        self.branches, self.choose, self.calls = nn.ModuleList(layers() for _ in range(4)), choose, 0

    def forward(self, x):
        self.calls += 1
        return self.branches[self.choose(self.calls) % 3](x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        dtypes = torch.float64, torch.bfloat16, torch.float32, torch.float16
        self.parts = nn.ModuleList(nn.Linear(5, 3).to(dtype) for dtype in dtypes)

    def forward(self, x):
        return sum(part(x.to(part.weight.dtype)).float() for part in self.parts).mean(1, keepdim=True)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(5, 4, 2).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.convolution(x[:, :, None, None] * torch.arange(4.0).view(2, 2)).mean((1, 2))


def frozen():
    net = layers()
    net[2].requires_grad_(False)
    return net


def batch(step, of_rank, size=6):
    generator = torch.Generator().manual_seed(100 * step + of_rank)
    return torch.randn(size, 5, generator=generator), torch.randn(size, 1, generator=generator)


def loss(model, x, y):
    return (model(x) - y).square().mean()


def plain_steps(model, optimizer, steps=STEPS, size=lambda step: 6, set_to_none=True):
    for step in range(steps):
        optimizer.zero_grad(set_to_none)
        loss(model, *batch(step, rank(), size(step))).backward()
        optimizer.step()


def accumulate(model, optimizer):
    for step in range(3 * STEPS):
        with contextlib.nullcontext() if step % 3 == 2 else model.no_sync():
            loss(model, *batch(step, rank())).backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def joined(**options):
    def steps(model, optimizer):
        with model.join(**options):
            plain_steps(model, optimizer, STEPS + rank())

    return steps


def with_own_hook(model, optimizer):
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    plain_steps(model, optimizer)


def compiled(model, optimizer):
    plain_steps(torch.compile(model, backend="aot_eager"), optimizer)


UNUSED = {"find_unused_parameters": True, **TINY_BUCKETS}
CASES = {
    "one bucket": (layers, plain_steps, {}),
    "many buckets": (layers, plain_steps, TINY_BUCKETS),
    "bucket views": (layers, plain_steps, {"gradient_as_bucket_view": True, **TINY_BUCKETS}),
    "kept gradients": (layers, lambda *args: plain_steps(*args, set_to_none=False), {"gradient_as_bucket_view": True}),
    "one weight": (lambda: nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Linear(1, 1, bias=False)), plain_steps, {}),
    "frozen layer": (frozen, plain_steps, TINY_BUCKETS),
    "unused parameters": (lambda: Branches(lambda call: call + rank()), plain_steps, UNUSED),
    "skipped buckets": (lambda: Branches(abs), plain_steps, {"skip_all_reduce_unused_params": True, **UNUSED}),
    "static graph": (lambda: Branches(bool), plain_steps, {"static_graph": True, **TINY_BUCKETS}),
    "no_sync": (layers, accumulate, TINY_BUCKETS),
    "no_sync with unused parameters": (lambda: Branches(lambda call: call // 2 + rank()), accumulate, UNUSED),
    "batch norm": (lambda: layers(nn.BatchNorm1d(37)), plain_steps, TINY_BUCKETS),
    "mixed dtypes": (Mixed, plain_steps, {}),
    "channels last": (Images, plain_steps, {}),
    "uneven last batch": (layers, lambda *args: plain_steps(*args, size=lambda s: 6 if s < 3 else 1 + rank()), {}),
    "join": (layers, joined(), TINY_BUCKETS),
    "join without the finished": (layers, joined(divide_by_initial_world_size=False), TINY_BUCKETS),
    "a hook of the user's": (layers, with_own_hook, {}),
    "torch.compile": (layers, compiled, {}),
}
if "skip_all_reduce_unused_params" not in inspect.signature(DistributedDataParallel).parameters:
    del CASES["skipped buckets"]


def run_case(wrap, make, steps, options):
    torch.manual_seed(0)
    model = wrap(make(), options)
    steps(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
    return model


def ours(net, options):
    return prepare_model(net, parallel_strategy_kwargs=options)


def run_cases():
    outcomes = {}
    for name, case in CASES.items():
        stock = run_case(lambda net, options: DistributedDataParallel(net, **options), *case)
        model = run_case(ours, *case)
        assert _averaging.averager_of(model), name
        outcomes[name] = gather((model.module.state_dict(), stock.module.state_dict()))
    return outcomes


@pytest.fixture(scope="module", params=[2, 3])
def outcomes(request, shared, tmp_path_factory):
    """For each case and rank, its state and that of stock DDP."""
    return trainer(tmp_path_factory.mktemp("runs"), run_cases, request.param).fit().return_value


@pytest.mark.parametrize("case", CASES)
def test_weights_match_stock_ddp(outcomes, case):
    for state, stock in outcomes[case]:
        torch.testing.assert_close(state, stock, **{"rtol": 0.02, "atol": 0.002} if case == "mixed dtypes" else {})


@pytest.mark.parametrize("case", CASES)
def test_every_rank_has_the_same_bits(outcomes, case):
    if case == "no_sync with unused parameters" and torch.__version__ < (2, 7):
        pytest.skip("in torch 2.3, stock DDP gives the ranks different weights too")
    weights = [{name: value for name, value in state.items() if "running" not in name} for state, _ in outcomes[case]]
    for other in weights[1:]:
        torch.testing.assert_close(other, weights[0], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["one bucket", "many buckets", "bucket views"])
def test_weights_match_one_process_on_the_global_batches(outcomes, case):
    torch.manual_seed(0)
    net = layers()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        parts = [batch(step, of_rank) for of_rank in range(len(outcomes[case]))]
        loss(net, *map(torch.cat, zip(*parts, strict=True))).backward()
        optimizer.step()
    torch.testing.assert_close(outcomes[case][0][0], net.state_dict())


def test_two_models_in_one_backward_pass_are_averaged_apart(shared, fit):
    def loop():
        gradients = []
        for wrap in (prepare_model, DistributedDataParallel):
            torch.manual_seed(0)
            both = nn.Sequential(wrap(nn.Linear(5, 5)), wrap(layers()))
            for step in range(3):
                loss(both, *batch(step, rank())).backward()
            gradients.append([parameter.grad for parameter in both.parameters()])
        torch.testing.assert_close(*gradients)

    fit(loop, 3)


def test_large_half_precision_gradients_do_not_overflow(shared, fit):
    def loop():
        model = prepare_model(nn.Linear(1, 1, bias=False).half())
        model(torch.tensor([[60_000.0]]).half()).backward()
        return model.module.weight.grad.item()

    assert fit(loop).return_value == 60_000


def test_gloo_averages_where_shared_memory_does_not_apply(shared, fit):
    def averaged_by_gloo(net, x):
        model = prepare_model(net)
        model(x).real.sum().backward()
        first, second = gather(net.weight.grad.to_dense())
        return _averaging.averager_of(model) is None and torch.equal(first, second)

    def loop():
        sparse = averaged_by_gloo(nn.Embedding(4, 2, sparse=True), torch.tensor([rank()]))
        complex_ = True
        if torch.__version__ >= (2, 13):  # in 2.7, Gloo cannot broadcast them
            complex_ = averaged_by_gloo(nn.Linear(1, 1, dtype=torch.cfloat), torch.tensor([rank() + 1j]))
        _mesh._reserve = lambda *args: []
        return sparse, complex_, averaged_by_gloo(nn.Linear(1, 1), torch.tensor([float(rank())]))

    assert fit(loop).return_value == (True, True, True)
    turned_off = {"name": "off", "torch_config": TorchConfig(shared_memory=False)}
    assert fit(lambda: averaged_by_gloo(nn.Linear(1, 1), torch.tensor([float(rank())])), **turned_off).return_value


def test_gloo_averages_if_torch_lacks_a_private_name(shared, fit):
    def loop():
        del DistributedDataParallel._get_ddp_logging_data
        model = prepare_model(nn.Linear(1, 1))
        model(torch.tensor([float(rank())])).backward()
        return _averaging.averager_of(model), model.module.weight.grad.item()

    assert fit(loop).return_value == (None, 0.5)


def test_a_prepared_model_can_be_copied_and_saved_whole(shared, fit):
    def loop():
        model = prepare_model(layers())
        torch.save(model, file := io.BytesIO())
        twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for each in (model, *twins):
            loss(each, *batch(0, rank())).backward()
            torch.testing.assert_close(each.module[0].weight.grad, model.module[0].weight.grad)

    fit(loop)


def test_dropped_models_give_back_their_memory_and_descriptors(shared, fit):
    def held():
        loss(prepare_model(layers()), *batch(0, 0)).backward()
        gc.collect()
        with open("/proc/self/maps") as maps:
            return maps.read().count("skate-gradients"), len(os.listdir("/proc/self/fd"))

    counts = fit(lambda: [held() for _ in range(4)]).return_value
    assert counts == [(0, counts[0][1])] * 4


def test_a_rank_that_waits_for_a_slow_peer_sleeps(shared, fit):
    def loop():
        import time

        model = prepare_model(layers())
        output = loss(model, *batch(0, 0))
        time.sleep(rank())
        began = time.thread_time()
        output.backward()
        return time.thread_time() - began

    assert fit(loop).return_value < 0.3


def test_fsdp_shards_the_model_and_matches_ddp(shared, fit):
    def loop():
        sharded = run_case(lambda net, _: prepare_model(net, parallel_strategy="fsdp"), layers, plain_steps, {})
        held = sum(parameter.numel() for parameter in sharded.parameters())
        replicated = run_case(ours, layers, plain_steps, {})
        torch.testing.assert_close(sharded(batch(9, 0)[0]), replicated(batch(9, 0)[0]))
        skate.train.report({"share": held / sum(parameter.numel() for parameter in replicated.parameters())})

    assert fit(loop).metrics["share"] == pytest.approx(0.5, abs=0.01)
