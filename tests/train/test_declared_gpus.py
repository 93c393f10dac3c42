"""What can be shown of the GPU paths on a machine that only declares its GPUs."""

import os

import pytest
import torch

import skate
from skate.train._sgd import trainer as sgd
from skate.train.torch import TorchConfig
from train.training import gather


@pytest.fixture(autouse=True, scope="module")
def _two_declared_gpus():
    with skate.init(num_cpus=2, num_gpus=2):
        yield


@pytest.mark.parametrize(
    ("share", "expected"), [(1, [("cuda:0", None), ("cuda:1", None)]), (0.5, [("cuda:0", None), ("cuda:0", "true")])]
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would select GPUs that may not exist")
def test_accelerate_is_told_each_ranks_device(fit, share, expected):
    def loop():
        assert "ACCELERATE_USE_CPU" not in os.environ
        return gather((os.environ["ACCELERATE_TORCH_DEVICE"], os.environ.get("ACCELERATE_BYPASS_DEVICE_MAP")))

    options = {"use_gpu": True, "resources_per_worker": {"GPU": share}, "torch_config": TorchConfig(backend="gloo")}
    assert fit(loop, **options).return_value == expected


def test_the_sgd_trainer_asks_a_node_with_gpus_and_not_the_driver(monkeypatch):
    assert sgd._has_gpus() == torch.backends.cuda.is_built()
    driver = os.getpid()
    monkeypatch.setattr(sgd, "_torch_has_cuda", lambda: os.getpid() != driver)
    assert sgd._has_gpus()
