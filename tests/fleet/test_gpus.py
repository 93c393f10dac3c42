"""The paths that need a real GPU. One is enough."""

import pytest

from fleet.shops import sales

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_gpu")]


class Mean:
    def __init__(self, stays):
        self.stays = stays

    def fit(self, y, X):
        import torch

        mean = torch.tensor(y, device="cuda").mean()
        self.mean = mean if self.stays else mean.cpu()

    def predict(self, horizon, X):
        return self.mean.repeat(horizon)


@pytest.mark.parametrize("share", [1, 0.25])
@pytest.mark.parametrize("stays", [False, True])
def test_models_are_fitted_on_a_gpu(fit, share, stays):
    fleet = fit(table := sales(6), models=Mean(stays), horizon=1, num_gpus=share)
    assert fleet.status().states == {"fitted": 6}
    means = table.groupby("shop")["units"].mean()
    assert fleet.predict(horizon=2)["forecast"].tolist() == pytest.approx(means.repeat(2).tolist())
