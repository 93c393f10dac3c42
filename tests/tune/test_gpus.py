"""The paths that need a real GPU. One is enough."""

import pytest

from skate import train, tune

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_gpu")]


def square(config):
    import torch

    x = torch.tensor(float(config["x"]), device="cuda", requires_grad=True)
    tune.report({"square": x * x}, checkpoint=tune.Checkpoint.from_dict({"x": x}))


@pytest.mark.parametrize("share", [1, 0.5])
def test_trials_report_tensors_from_a_gpu(fit, share):
    grid = fit(tune.with_resources(square, {"gpu": share}), {"x": tune.grid_search([3, 1, 2])})
    assert [result.metrics["square"] for result in grid] == [9, 1, 4]
    assert grid.get_best_result("square", "min").checkpoint.to_dict()["x"].item() == 1


def test_a_trial_that_sees_no_gpu_runs_a_trainer_on_one(fit):
    def loop(config):
        import torch

        x = torch.tensor(float(config["x"]), device=train.torch.get_device())
        train.report({"x": x, "on_gpu": x.is_cuda}, train.Checkpoint.from_dict({"x": x}))
        return x

    trainer = train.torch.TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=1, use_gpu=True))
    grid = fit(trainer, {"train_loop_config": {"x": tune.grid_search([1, 2])}})
    assert [(result.error, result.metrics["x"], result.metrics["on_gpu"]) for result in grid] == [
        (None, 1, True),
        (None, 2, True),
    ]


def test_a_trial_that_fills_or_breaks_the_gpu_leaves_it_fit_for_the_next(fit):
    def trainable(config):
        import torch

        trainable.kept = torch.empty(int(torch.cuda.mem_get_info()[1] * 0.6), dtype=torch.uint8, device="cuda")
        return {"picked": torch.arange(2, device="cuda")[torch.tensor([config["index"]], device="cuda")].item()}

    grid = fit(tune.with_resources(trainable, {"gpu": 1}), {"index": tune.grid_search([0, 5, 1, 0])})
    assert [result.metrics.get("picked") for result in grid] == [0, None, 1, 0]
