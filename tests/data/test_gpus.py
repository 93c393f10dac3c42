"""The paths that need a real GPU. One is enough."""

import pytest

from data.datasets import column
from skate import data

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_gpu")]


def double(batch):
    import torch

    return {"id": torch.tensor(batch["id"], device="cuda") * 2}


class Double:
    def __call__(self, batch):
        return double(batch)


@pytest.mark.parametrize("fn", [double, Double])
@pytest.mark.parametrize("share", [1, 0.5])
def test_a_gpu_stage_hands_its_tensors_to_a_cpu_stage(fn, share):
    doubled = data.range(32, override_num_blocks=4).map_batches(fn, num_gpus=share, batch_size=4, concurrency=2)
    assert column(doubled.map(lambda row: {"id": row["id"] + 1})) == list(range(1, 64, 2))


@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_are_moved_to_the_gpu(pin_memory):
    batches = data.range(4).iter_torch_batches(batch_size=2, device="cuda", pin_memory=pin_memory)
    assert [(batch["id"].is_cuda, batch["id"].tolist()) for batch in batches] == [(True, [0, 1]), (True, [2, 3])]
