"""Train copies of a model apart, each on data that the others never see, and merge them by averaging their weights."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skate
from skate.train import average_weights

ROUNDS = 10


def classifier(weights: dict | None = None) -> nn.Module:
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if weights is not None:
        net.load_state_dict(weights)
    return net


@skate.remote
class Site:
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        torch.manual_seed(0)
        self.loader = DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True)

    def improve(self, weights: dict) -> dict:
        net = classifier(weights)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.2)
        for x, y in self.loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
        return net.state_dict()


def accuracy(weights: dict) -> float:
    return (classifier(weights)(x_test).argmax(1) == y_test).float().mean().item()


skate.init()
torch.manual_seed(0)

pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits), random_state=0
)
shares = [y_train < 5, y_train >= 5]
sites = [Site.remote(x_train[share], y_train[share]) for share in shares]

# The copies must start from the same weights. Otherwise their units would not correspond, and the mean would be noise.
merged = classifier().state_dict()
for _ in range(ROUNDS):
    copies = [site.improve.remote(merged) for site in sites]
    merged = average_weights(copies, weights=[int(share.sum()) for share in shares])

for name, weights in zip(("Digits 0 to 4", "Digits 5 to 9", "Merged"), [*skate.get(copies), merged], strict=True):
    print(f"{name}: {accuracy(weights):.1%} right")
