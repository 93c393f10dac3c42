"""What declared GPUs cannot show."""

import pytest

import skate
from skate._node.gpus import find_gpus

GPUS, MODEL = find_gpus(None)
pytestmark = pytest.mark.gpu


def compute():
    import torch

    if not torch.cuda.is_available():
        return None
    return torch.cuda.device_count(), torch.ones(64, 64, device="cuda").matmul(torch.ones(64, device="cuda")).sum()


def test_gpus_are_found_and_named(start):
    start(num_gpus=None)
    assert skate.cluster_resources()["GPU"] == len(GPUS)
    count, total = skate.get(skate.remote(compute).options(num_gpus=1, accelerator_type=MODEL).remote())
    assert (count, total.item(), total.is_cuda) == (1, 4096, True)


def test_only_tasks_with_a_gpu_can_use_one_even_after_the_driver_has(start):
    assert compute() is not None
    start(num_gpus=None)
    task = skate.remote(compute)
    shares = skate.get([task.options(num_gpus=0.5).remote() for _ in range(3)])
    assert [total.item() for _, total in shares] == [4096] * 3
    assert skate.get(task.remote()) is None


def test_a_tasks_gpu_memory_is_free_before_the_next_one_starts(start):
    @skate.remote(num_gpus=len(GPUS))
    def take_most():
        import torch

        free, total = torch.cuda.mem_get_info()
        take_most.kept = torch.empty(int(total * 0.6), dtype=torch.uint8, device="cuda")
        return free / total

    start(num_gpus=None)
    assert min(skate.get([take_most.remote() for _ in range(3)])) > 0.6


def test_an_empty_outer_setting_hides_the_gpus(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    start(num_gpus=None)
    assert "GPU" not in skate.cluster_resources()


def test_a_cuda_tensor_arrives_on_the_receivers_gpu_or_else_on_its_cpu(start):
    import torch

    def describe(model, tensor):
        return model.weight.device.type, tensor.device.type, tensor.tolist()

    start(num_gpus=None)
    last = f"cuda:{len(GPUS) - 1}"
    values = torch.nn.Linear(2, 2).to(last), torch.arange(3, device=last)
    assert skate.get(skate.remote(describe).remote(*values)) == ("cpu", "cpu", [0, 1, 2])
    assert skate.get(skate.remote(describe, num_gpus=1).remote(*values)) == ("cuda", "cuda", [0, 1, 2])
