"""Distributions of actions, each made from a network's outputs.

torch's own check their arguments and cannot draw from a given generator. These draw their noise on the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

_LOG_STD_RANGE = -20.0, 2.0
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Distribution:
    def sample(self, generator: torch.Generator | None = None) -> torch.Tensor:
        raise NotImplementedError

    def mode(self) -> torch.Tensor:
        raise NotImplementedError

    def logp(self, actions: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def entropy(self) -> torch.Tensor:
        raise NotImplementedError

    def to_deterministic(self) -> Distribution:
        return _Certain(self.mode())


class _Certain(Distribution):
    def __init__(self, actions: torch.Tensor) -> None:
        self._actions = actions

    def sample(self, generator: torch.Generator | None = None) -> torch.Tensor:
        return self._actions

    def mode(self) -> torch.Tensor:
        return self._actions


class Categorical(Distribution):
    def __init__(self, logits: torch.Tensor) -> None:
        self.log_probs = logits.log_softmax(-1)

    def sample(self, generator: torch.Generator | None = None) -> torch.Tensor:
        """The Gumbel-max trick."""
        noise = torch.empty(self.log_probs.shape).exponential_(generator=generator).log_()
        return (self.log_probs - noise.to(self.log_probs.device)).argmax(-1)

    def mode(self) -> torch.Tensor:
        return self.log_probs.argmax(-1)

    def logp(self, actions: torch.Tensor) -> torch.Tensor:
        return self.log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> torch.Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def kl(self, other: Categorical) -> torch.Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum(-1)


class MultiCategorical(Distribution):
    def __init__(self, logits: torch.Tensor, counts: Sequence[int]) -> None:
        self.parts = list(map(Categorical, logits.split(list(counts), -1)))

    def sample(self, generator: torch.Generator | None = None) -> torch.Tensor:
        return torch.stack([part.sample(generator) for part in self.parts], -1)

    def mode(self) -> torch.Tensor:
        return torch.stack([part.mode() for part in self.parts], -1)

    def logp(self, actions: torch.Tensor) -> torch.Tensor:
        return sum(part.logp(own) for part, own in zip(self.parts, actions.unbind(-1), strict=True))

    def entropy(self) -> torch.Tensor:
        return sum(part.entropy() for part in self.parts)

    def kl(self, other: MultiCategorical) -> torch.Tensor:
        return sum(mine.kl(theirs) for mine, theirs in zip(self.parts, other.parts, strict=True))


class Gaussian(Distribution):
    """The outputs are the means, and then the logs of the standard deviations."""

    def __init__(self, outputs: torch.Tensor) -> None:
        self.mean, log_std = outputs.chunk(2, -1)
        self.log_std = log_std.clamp(*_LOG_STD_RANGE)
        self.std = self.log_std.exp()

    def sample(self, generator: torch.Generator | None = None) -> torch.Tensor:
        """Gradients flow through it."""
        return self.mean + self.std * torch.randn(self.mean.shape, generator=generator).to(self.mean.device)

    def mode(self) -> torch.Tensor:
        return self.mean

    def logp(self, actions: torch.Tensor) -> torch.Tensor:
        return -(0.5 * ((actions - self.mean) / self.std).square() + self.log_std + _LOG_SQRT_2PI).sum(-1)

    def entropy(self) -> torch.Tensor:
        return (self.log_std + 0.5 + _LOG_SQRT_2PI).sum(-1)

    def kl(self, other: Gaussian) -> torch.Tensor:
        spread = (self.std.square() + (self.mean - other.mean).square()) / other.std.square()
        return (other.log_std - self.log_std + 0.5 * (spread - 1)).sum(-1)


class SquashedGaussian(Distribution):
    """The tanh of a Gaussian."""

    def __init__(self, outputs: torch.Tensor) -> None:
        self._gaussian = Gaussian(outputs)

    def sample(self, generator: torch.Generator | None = None) -> torch.Tensor:
        return self._gaussian.sample(generator).tanh()

    def mode(self) -> torch.Tensor:
        return self._gaussian.mean.tanh()

    def logp(self, actions: torch.Tensor) -> torch.Tensor:
        return self._logp(actions.clamp(-1 + 1e-6, 1 - 1e-6).atanh())

    def sample_with_logp(self, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Exact even where tanh rounds to 1, unlike `logp`."""
        raw = self._gaussian.sample(generator)
        return raw.tanh(), self._logp(raw)

    def _logp(self, raw: torch.Tensor) -> torch.Tensor:
        log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # of tanh
        return self._gaussian.logp(raw) - log_slope.sum(-1)
