"""Pass a ref to a task, and the task starts once the value exists. The calls form a graph, with no waiting here.

This one solves a least-squares problem.
"""

import numpy as np
from numpy.typing import NDArray

import skate

Array = NDArray[np.float64]


@skate.remote
def sample(rows: int) -> Array:
    return np.random.default_rng(0).normal(size=(rows, 3))


@skate.remote
def measure(features: Array) -> Array:
    return features @ np.array([2.0, -1.0, 0.5]) + np.random.default_rng(1).normal(0, 0.1, len(features))


@skate.remote
def inner_products(left: Array, right: Array) -> Array:
    return left.T @ right


@skate.remote
def solve(gram: Array, moments: Array) -> list[float]:
    return [round(float(weight), 2) for weight in np.linalg.solve(gram, moments)]


skate.init()

features = sample.remote(200_000)  # written once to shared memory, and read from there by three tasks
targets = measure.remote(features)
gram = inner_products.remote(features, features)  # runs beside `measure`
moments = inner_products.remote(features, targets)
weights = solve.remote(gram, moments)

print(f"Recovered the weights {skate.get(weights)}")
