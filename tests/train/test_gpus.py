"""The paths that need a real GPU. One is enough."""

import pytest
import torch
import torch.distributed as dist

from skate import train
from train.training import descend, gather, rank

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")


def test_one_rank_has_an_nccl_group_and_gets_its_model_and_batches_on_the_gpu(start, fit):
    def loop():
        model = train.torch.prepare_model(torch.nn.Linear(2, 1))
        (batch,) = train.torch.prepare_data_loader(torch.utils.data.DataLoader(torch.ones(3, 2), 3))
        dist.all_reduce(total := batch.sum())
        train.report({"total": total, "backend": dist.get_backend(), "device": str(model(batch).device)})

    start(num_gpus=1)
    assert fit(loop, 1, use_gpu=True).metrics == {"total": 6, "backend": "nccl", "device": "cuda:0"}


def test_ranks_that_share_a_gpu_average_through_gloo(start, fit):
    def loop():
        model = train.torch.prepare_model(torch.nn.Linear(1, 1))
        model(torch.full((1,), float(rank()), device=train.torch.get_device())).backward()
        return gather((dist.get_backend(), model.module.weight.grad.item()))

    start(num_gpus=1)
    assert fit(loop, use_gpu=True, resources_per_worker={"GPU": 0.5}).return_value == [("gloo", 0.5)] * 2


def test_training_on_a_gpu_matches_the_cpu(start, fit):
    start(num_gpus=1)
    on_gpu = fit(lambda: descend(2), use_gpu=True, resources_per_worker={"GPU": 0.5}).return_value[0]
    torch.testing.assert_close(on_gpu, fit(lambda: descend(2), name="cpu").return_value[0], rtol=1e-4, atol=1e-5)
