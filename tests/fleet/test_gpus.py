"""The paths that need a real GPU. One is enough."""

import pytest

from fleet.shops import sales

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_gpu")]


class Mean:
    def fit(self, y, X):
        import torch

        self.mean = torch.tensor(y, device="cuda").mean().cpu()

    def predict(self, horizon, X):
        return self.mean.repeat(horizon)


@pytest.mark.parametrize("share", [1, 0.25])
def test_models_are_fitted_on_a_gpu(fit, share):
    fleet = fit(table := sales(6), models=Mean(), horizon=1, num_gpus=share)
    assert fleet.status().states == {"fitted": 6}
    means = table.groupby("shop")["units"].mean()
    assert fleet.predict(horizon=2)["forecast"].tolist() == pytest.approx(means.repeat(2).tolist())
