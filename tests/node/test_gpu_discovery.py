"""Which GPUs a node hands out, given what NVML says."""

import pynvml
import pytest

from skate._node.gpus import find_gpus, gpu_model

H100, T400, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA T400", "NVIDIA A100-SXM4-40GB"


@pytest.fixture
def machine(monkeypatch):
    """Each GPU is its name, or its name and its slots for MIG instances."""

    def install(gpus, visible):
        def unless_missing(value):
            if not value:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return value

        cards = [(gpu, []) if isinstance(gpu, str) else gpu for gpu in gpus]
        answers = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetName": lambda index: cards[index][0],
            "nvmlDeviceGetUUID": lambda handle: handle if isinstance(handle, str) else f"GPU-{handle}f3a",
            "nvmlDeviceGetMigMode": lambda index: unless_missing(cards[index][1]) and [1, 1],
            "nvmlDeviceGetMaxMigDeviceCount": lambda index: len(cards[index][1]),
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda index, slot: unless_missing(cards[index][1][slot]),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answer)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return install


DIVIDED = A100, ["MIG-a", None, "MIG-b", "MIG-c"]


@pytest.mark.parametrize(
    ("gpus", "visible", "ids", "model"),
    [
        ([H100] * 2, None, ["0", "1"], "H100"),
        ([T400, H100], "1", ["1"], "H100"),
        ([T400, H100], "GPU-1f", ["GPU-1f"], "H100"),
        ([T400, H100], None, ["0", "1"], None),
        ([H100] * 4, "0,-1,1", ["0"], "H100"),
        ([H100] * 2, "1,5,0", ["1"], "H100"),
        ([H100], "", [], None),
        ([], "0,1", [], None),
        ([DIVIDED], "MIG-a,MIG-b,MIG-c", ["MIG-a", "MIG-b", "MIG-c"], "A100"),
        ([DIVIDED, A100], None, ["MIG-a", "MIG-b", "MIG-c", "1"], "A100"),
        ([DIVIDED], "0", ["0"], "A100"),
    ],
)
def test_the_visible_devices_are_counted_and_named(machine, gpus, visible, ids, model):
    machine(gpus, visible)
    assert find_gpus(None) == (ids, model)


def test_a_declared_number_takes_the_first_devices(machine):
    machine([DIVIDED], None)
    assert find_gpus(2) == (["MIG-a", "MIG-b"], "A100")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        (A100, "A100"),
        (H100, "H100"),
        ("Tesla T4", "T4"),
        ("NVIDIA RTX A6000", "RTX-A6000"),
        ("Quadro RTX 6000", "RTX-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA GeForce RTX 4070 Ti", "GeForce-RTX-4070-Ti"),
        ("NVIDIA TITAN V", "TITAN-V"),
    ],
)
def test_gpu_models_are_named_as_accelerator_types(name, model):
    assert gpu_model(name) == model
