"""A parameter server on plain actors: one holds the weights, and the others compute gradients on their own data."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import skate
from skate.actor import ActorHandle

WORKERS, STEPS = 2, 300


@skate.remote
class Server:
    def __init__(self, rate: float) -> None:
        self.rate, self.weights = rate, np.zeros((64, 10))

    def apply(self, *gradients: np.ndarray) -> np.ndarray:
        self.weights = self.weights - self.rate * sum(gradients)
        return self.weights


@skate.remote
class Worker:
    def __init__(self, x: np.ndarray, y: np.ndarray, seed: int) -> None:
        self.x, self.y, self.random = x, y, np.random.default_rng(seed)

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """Of softmax regression, on one batch."""
        batch = self.random.choice(len(self.x), 64)
        scores = self.x[batch] @ weights
        odds = np.exp(scores - scores.max(1, keepdims=True))
        errors = odds / odds.sum(1, keepdims=True) - np.eye(10)[self.y[batch]]
        return self.x[batch].T @ errors / len(batch)


def in_step(server: ActorHandle[Server], workers: list[ActorHandle[Worker]]) -> np.ndarray:
    """Each update waits for every worker. Only refs pass through this process."""
    weights = server.apply.remote()
    for _ in range(STEPS):
        weights = server.apply.remote(*[worker.gradient.remote(weights) for worker in workers])
    return skate.get(weights)


def as_they_come(server: ActorHandle[Server], workers: list[ActorHandle[Worker]]) -> np.ndarray:
    """Each gradient is applied once it is ready, so a slow worker holds nobody up."""
    weights = server.apply.remote()
    pending = {worker.gradient.remote(weights): worker for worker in workers}
    for _ in range(STEPS * len(workers)):
        (gradient,), _ = skate.wait(list(pending))
        worker, weights = pending.pop(gradient), server.apply.remote(gradient)
        pending[worker.gradient.remote(weights)] = worker
    return skate.get(weights)


skate.init()

pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(pixels / 16, digits, random_state=0)
workers = [Worker.remote(x_train[n::WORKERS], y_train[n::WORKERS], seed=n) for n in range(WORKERS)]

for name, descend in (("Synchronous", in_step), ("Asynchronous", as_they_come)):
    weights = descend(Server.remote(rate=0.5), workers)
    print(f"{name}: {np.mean((x_test @ weights).argmax(1) == y_test):.1%} right")
