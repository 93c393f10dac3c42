"""Tables and models for the tests of fleets."""

import os
import signal

import numpy as np
import pandas as pd


def sales(shops=3, days=35, seed=0):
    """The shop numbered n sells about 100 n a day, more at weekends and more each week."""
    random, day = np.random.default_rng(seed), np.arange(days)
    frames = (
        pd.DataFrame(
            {
                "shop": f"{n:03}",
                "day": pd.date_range("2024-01-01", periods=days),
                "units": (100 * n + 10 + day * n / 4 + 20 * (day % 7 > 4) + random.random(days)).round(2),
            }
        )
        for n in range(shops)
    )
    return pd.concat(frames, ignore_index=True)


def one(times, values=None, shop="a"):
    values = np.arange(len(times), dtype=float) if values is None else values
    return pd.DataFrame({"shop": shop, "day": times, "units": values})


class Drift:
    """Continues the line from the first value to the last."""

    def fit(self, y, X):
        self.last, self.slope = y[-1], (y[-1] - y[0]) / max(1, len(y) - 1)

    def update(self, y, X):
        self.last = y[-1]

    def predict(self, horizon, X):
        return self.last + self.slope * np.arange(1, horizon + 1)


class Echo:
    """Forecasts the very values that it was given, from the first on."""

    def fit(self, y, X):
        self.y = y

    def predict(self, horizon, X):
        return np.resize(self.y, horizon)


class Troubled(Drift):
    """Misbehaves on the shops that it is given."""

    def __init__(self, **troubles):
        self.troubles = troubles

    def fit(self, y, X):
        super().fit(y, X)
        match [name for name, shop in self.troubles.items() if shop == y[0] // 100]:
            case ["raises"]:
                raise ArithmeticError("no <b>sales</b>")
            case ["exits"]:
                raise SystemExit(3)
            case ["crashes"]:
                os.kill(os.getpid(), signal.SIGSEGV)
            case ["hangs"]:
                signal.pause()
            case ["nan"]:
                self.last = np.nan


class Logged(Drift):
    """Notes each fit in a file."""

    def __init__(self, path, hangs_at=None):
        self.path, self.hangs_at = path, hangs_at

    def fit(self, y, X):
        if y[0] // 100 == self.hangs_at:
            signal.pause()
        super().fit(y, X)
        with open(self.path, "a") as log:
            print(int(y[0] // 100), file=log)


def logged(path):
    """The shops that have been fitted since the last call."""
    shops = sorted(map(int, path.read_text().split())) if path.exists() else []
    path.write_text("")
    return shops
