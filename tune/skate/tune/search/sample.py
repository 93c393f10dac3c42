"""The values that a hyperparameter may take."""

from __future__ import annotations

import inspect
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from skate._common.checks import check_count
from skate._common.packages import require

__all__ = [
    "Categorical",
    "Domain",
    "Float",
    "Function",
    "Integer",
    "choice",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "sample_from",
    "uniform",
]


class Domain:
    """A distribution over one hyperparameter."""

    def sample(self, config: Mapping[str, Any] | None = None, size: int = 1, random_state: Any = None) -> Any:
        """One value, or `size` of them. `random_state` is a seed or a generator of NumPy's or Python's."""
        check_count("size", size, 1)
        rng = random.Random(seed_from(random_state))
        values = [self._draw(rng, config or {}) for _ in range(size)]
        if size == 1:
            return values[0]
        return require("numpy", "tune").array(values) if isinstance(self, Number) else values

    def _draw(self, rng: random.Random, config: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class Number(Domain):
    """`least` and `most` are both possible values. With `q`, so is every multiple of it between them."""

    def __init__(self, lower: float, upper: float, *, log: bool = False, q: float | None = None) -> None:
        for bound in (lower, upper, 1 if q is None else q):
            if isinstance(bound, bool) or not isinstance(bound, numbers.Real) or math.isnan(bound):
                raise TypeError(f"The bounds and step of a search space must be numbers, not {bound!r}.")
        self.lower, self.upper, self.log, self.q = lower, upper, log, q
        if q is not None and q <= 0:
            raise ValueError(f"The step q must be above 0, not {q!r}.")
        if log and lower <= 0:
            raise ValueError(f"A logarithmic range must start above 0, not at {lower!r}. Use a uniform one instead.")
        self.least, self.most = self._extremes()
        if self.least > self.most:
            raise ValueError(f"{self} holds no value. Give the lower bound first, and leave room for one.")

    def _extremes(self) -> tuple[float, float]:
        if not math.isfinite(self.upper - self.lower):
            raise ValueError(f"{self} needs finite bounds. For a normal distribution, use randn().")
        if self.q is None:
            return self.lower, self.upper
        first, last = math.ceil(self.lower / self.q - 1e-9), math.floor(self.upper / self.q + 1e-9)
        return _multiple(first, self.q), _multiple(last, self.q)

    def _settle(self, value: float) -> Any:
        """The nearest possible value."""
        if self.q is not None:
            value = _multiple(round(value / self.q), self.q)
        return min(max(value, self.least), self.most)

    def __repr__(self) -> str:
        kind = "randint" if isinstance(self, Integer) else "uniform"
        name = "q" * (self.q is not None) + "log" * self.log + kind
        return f"{name}({', '.join(str(each) for each in (self.lower, self.upper, self.q) if each is not None)})"


class Float(Number):
    def _settle(self, value: float) -> float:
        return float(super()._settle(value))

    def _draw(self, rng: random.Random, config: Mapping[str, Any]) -> float:
        if self.log:
            return self._settle(math.exp(rng.uniform(math.log(self.lower), math.log(self.upper))))
        return self._settle(rng.uniform(self.lower, self.upper))


class Integer(Number):
    """Without a step, the upper bound is left out."""

    def _extremes(self) -> tuple[float, float]:
        least, most = super()._extremes()
        if self.q is not None and self.q != int(self.q):
            raise ValueError(f"{self} needs a whole step. For fractions, use quniform().")
        return math.ceil(least), math.ceil(most) - (self.q is None)

    def _settle(self, value: float) -> int:
        return int(super()._settle(value))

    def _draw(self, rng: random.Random, config: Mapping[str, Any]) -> int:
        if self.log:
            return self._settle(math.exp(rng.uniform(math.log(self.lower), math.log(self.upper))))
        return rng.randrange(int(self.least), int(self.most) + 1, int(self.q or 1))


class Normal(Float):
    def __init__(self, mean: float, sd: float, q: float | None = None) -> None:
        if not (math.isfinite(mean) and 0 < sd < math.inf):
            raise ValueError(f"A normal distribution needs a finite mean and an sd above 0, not {mean!r} and {sd!r}.")
        self.mean, self.sd = mean, sd
        super().__init__(-math.inf, math.inf, q=q)

    def _extremes(self) -> tuple[float, float]:
        return self.lower, self.upper

    def _draw(self, rng: random.Random, config: Mapping[str, Any]) -> float:
        return self._settle(rng.gauss(self.mean, self.sd))

    def __repr__(self) -> str:
        return f"randn({self.mean}, {self.sd})" if self.q is None else f"qrandn({self.mean}, {self.sd}, {self.q})"


class Categorical(Domain):
    def __init__(self, categories: Iterable[Any]) -> None:
        self.categories = _options("choice", categories)

    def _draw(self, rng: random.Random, config: Mapping[str, Any]) -> Any:
        return rng.choice(self.categories)

    def __len__(self) -> int:
        return len(self.categories)

    def __getitem__(self, index: int) -> Any:
        return self.categories[index]

    def __repr__(self) -> str:
        return f"choice({self.categories!r})"


class Function(Domain):
    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise TypeError(f"sample_from needs a function of the config, not {func!r}.")
        self.func = func
        try:
            inspect.signature(func).bind({})
            self._takes_config = True
        except (TypeError, ValueError):
            self._takes_config = False

    def _draw(self, rng: random.Random, config: Mapping[str, Any]) -> Any:
        if not self._takes_config:
            return self.func()
        return self.func(config if isinstance(config, ConfigView) else ConfigView(config))

    def __repr__(self) -> str:
        return "sample_from(...)"


class ConfigView(Mapping[Any, Any]):
    """What `sample_from` is given. It answers to `config["x"]`, and to the older `spec.config.x`."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self._values = values

    def __getitem__(self, key: Any) -> Any:
        if key == "config" and key not in self._values:
            return self
        value = self._values[key]
        return ConfigView(value) if type(value) is dict else value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (name != "config" and name not in self._values):
            raise AttributeError(f"The config has no key {name!r}.")
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def uniform(lower: float, upper: float) -> Float:
    return Float(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    """Multiples of `q`, with both bounds included."""
    return Float(lower, upper, q=q)


def loguniform(lower: float, upper: float, base: float = 10) -> Float:
    """Every order of magnitude is equally likely, whatever `base` is."""
    return Float(lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Float:
    return Float(lower, upper, log=True, q=q)


def randint(lower: int, upper: int) -> Integer:
    """Whole numbers, without `upper`."""
    return Integer(lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """Multiples of `q`, with both bounds included."""
    return Integer(lower, upper, q=q)


def lograndint(lower: int, upper: int, base: float = 10) -> Integer:
    return Integer(lower, upper, log=True)


def qlograndint(lower: int, upper: int, q: int, base: float = 10) -> Integer:
    return Integer(lower, upper, log=True, q=q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Float:
    return Normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Float:
    return Normal(mean, sd, q)


def choice(categories: Iterable[Any]) -> Categorical:
    """One of the categories, which may hold search spaces themselves."""
    return Categorical(categories)


def sample_from(func: Callable[..., Any]) -> Function:
    """Whatever `func` returns. It is given the rest of the trial's config."""
    return Function(func)


def grid_search(values: Iterable[Any]) -> dict[str, Sequence[Any]]:
    """Each of the values, in every combination with the other grids."""
    return {"grid_search": _options("grid_search", values)}


def _options(name: str, values: Iterable[Any]) -> Sequence[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} needs a list of values, not {values!r}.")
    is_vector = getattr(values, "ndim", None) == 1 and hasattr(values, "tolist")
    options = values if isinstance(values, range) else values.tolist() if is_vector else list(values)  # type: ignore[attr-defined]
    if not options:
        raise ValueError(f"{name} needs at least one value.")
    return options


def _multiple(count: int, q: float) -> float:
    """3 times 0.1 is 0.3 here, without the noise of binary fractions."""
    return count * q if isinstance(q, int) else float(f"{count * q:.14g}")


def seed_from(random_state: Any) -> int:
    """With None, the seed comes from a global generator, so `numpy.random.seed` makes a sweep repeatable."""
    if random_state is None:
        random_state = sys.modules.get("numpy.random", random)
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    if not callable(getattr(random_state, "random", None)):
        raise TypeError(f"A seed must be a whole number or a random generator, not {random_state!r}.")
    return int(random_state.random() * 2**53)
