"""A small neural network for each series. Where there are GPUs, four series share each."""

import tempfile

import numpy as np
import pandas as pd
import torch

import skate
from skate import fleet


class Network:
    """Predicts each value from the `lags` before it. The network is made in `fit`, from the settings."""

    def __init__(self, lags: int, steps: int = 100) -> None:
        self.lags, self.steps = lags, steps

    def fit(self, y: np.ndarray, X: None) -> None:
        device = "cuda" if skate.get_gpu_ids() else "cpu"
        self.mean, self.scale = y.mean(), y.std() or 1
        values = torch.tensor((y - self.mean) / self.scale, dtype=torch.float32, device=device)
        windows = values.unfold(0, self.lags + 1, 1)
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(self.lags, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to(device)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.02, weight_decay=0.01)
        for _ in range(self.steps):
            optimizer.zero_grad()
            (net(windows[:, :-1]) - windows[:, -1:]).square().mean().backward()
            optimizer.step()
        # What is stored is on the CPU, so that forecasting needs no GPU.
        self.net, self.recent = net.cpu(), values[-self.lags :].tolist()

    @torch.no_grad()
    def predict(self, horizon: int, X: None) -> np.ndarray:
        values = list(self.recent)
        for _ in range(horizon):
            values.append(self.net(torch.tensor(values[-self.lags :])).item())
        return np.array(values[self.lags :]) * self.scale + self.mean


def waves(count: int, length: int = 200) -> pd.DataFrame:
    random, steps = np.random.default_rng(0), np.arange(length)
    values = [np.sin(steps / random.uniform(1, 3)) + random.normal(0, 0.05, length) for _ in range(count)]
    return pd.concat(pd.DataFrame({"unique_id": f"wave {n}", "ds": steps, "y": y}) for n, y in enumerate(values))


if __name__ == "__main__":
    skate.init()
    share = 0.25 if skate.cluster_resources().get("GPU") else 0
    with tempfile.TemporaryDirectory() as folder:
        network = Network(lags=12)
        print(fleet.fit(waves(12), folder, models=network, horizon=10, windows=1, num_gpus=share).status(top=3))
