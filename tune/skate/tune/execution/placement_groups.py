"""What one trial holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from skate._common.checks import check_amount, check_choice, check_type

__all__ = ["PlacementGroupFactory"]


class PlacementGroupFactory:
    """The trial runs in the first bundle. The others are reserved for the tasks and actors that it starts."""

    def __init__(self, bundles: Sequence[Mapping[str, float]], strategy: str = "PACK") -> None:
        check_type("bundles", bundles, (list, tuple), 'a list such as [{"CPU": 1}, {"GPU": 1}]')
        check_choice("strategy", strategy, ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"))
        self.bundles, self.strategy = list(map(_checked, bundles)), strategy
        if not self.bundles or not all(self.bundles[1:]):
            raise ValueError(f"A trial needs a bundle, and only its first may be empty, unlike in {bundles!r}.")

    @property
    def head_cpus(self) -> float:
        return self.bundles[0].get("CPU", 0.0)

    @property
    def required_resources(self) -> dict[str, float]:
        total: Counter[str] = Counter()
        for bundle in self.bundles:
            total.update(bundle)
        return dict(total)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(frozenset(bundle.items()) for bundle in self.bundles))

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self.bundles}, {self.strategy!r})"


def _checked(bundle: Mapping[str, float]) -> dict[str, float]:
    check_type("A trial's resources", bundle, Mapping, 'a dict such as {"cpu": 2, "gpu": 0.5}')
    for name, amount in bundle.items():
        check_type("The name of a resource", name, str, "a string")
        check_amount(f"The amount of {name!r}", amount)
    named = {name.upper() if name in ("cpu", "gpu") else name: float(amount) for name, amount in bundle.items()}
    if named.get("GPU", 0) > 1 and named["GPU"] % 1:
        raise ValueError(f"Ask for whole GPUs or for a fraction of one, not {named['GPU']}.")
    return {name: amount for name, amount in named.items() if amount}
