"""Decides, in the driver, whether each rank trains a model of its own by mistake. `_weights` takes the samples.

Only the weights count, and not the means that keep them together. So gradients that are averaged by hand pass, and
so does any method that lets the weights part and brings them together again, such as local SGD.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

PATIENCE_STEPS = 1000
"""How long weights may be apart before they must have met. Local SGD averages them every few hundred steps at most."""

Values = list[Sequence[float]]
"""A few numbers from each of a few parameters."""


@dataclass(frozen=True)
class Sample:
    """What one rank knows of the weights that one optimizer trains."""

    size: int
    steps: int
    at_start: Values
    in_training: tuple[int, Values] | None
    """A recent step's number, and the values before it."""
    now: Values
    trail: Sequence[int]
    """A hash of one parameter before each of the last `PATIENCE_STEPS` steps."""
    description: str = ""
    is_prepared: bool = False
    is_brief: bool = False
    """Whether it is small or was soon fitted, and that between two reports."""
    alternates_with: Collection[int] = ()
    """The models that took steps between this one's."""


Samples = Mapping[int, Sample] | None
"""A rank's, by a hash of the parameters' shapes. None if the rank has shown that its weights are meant to differ."""


class DriftCheck:
    def __init__(self) -> None:
        self._is_deliberate = False

    def find(self, ranks: Sequence[Samples], files: Sequence[Collection[str] | None] | None) -> str | None:
        """The text of an error, or None. `files` has those of each rank's checkpoint, and is None when the run ends."""
        known = [samples for samples in ranks if samples is not None]
        self._is_deliberate |= files is not None and _each_has_its_own(files)
        if self._is_deliberate or len(known) < len(ranks):
            return None
        is_result = files is None or any(each is not None for each in files)
        shared = {key: first for key, first in known[0].items() if all(key in samples for samples in known)}
        strays = {
            key: next((rank for rank in range(1, len(known)) if _has_drifted(first, known[rank][key])), 0)
            for key, first in shared.items()
        }
        together = {key for key, rank in strays.items() if not rank}
        for key, first in shared.items():
            if strays[key] and (is_result or first.steps >= PATIENCE_STEPS) and not _is_aside(first, together):
                return _explain(first, strays[key], has_company=bool(together))
        return None


def _is_aside(sample: Sample, together: set[int]) -> bool:
    """A probe is fitted in one go while the real model rests. A GAN's second network takes turns with the first."""
    return bool(together) and sample.is_brief and not sample.is_prepared and together.isdisjoint(sample.alternates_with)


def _each_has_its_own(files: Sequence[Collection[str] | None]) -> bool:
    """A program that saves a file for each rank knows that they differ, and loses none of them."""
    counts = Counter(name for names in files for name in names or ())
    return all(any(counts[name] == 1 for name in names or ()) for names in files)


def _has_drifted(one: Sample, other: Sample) -> bool:
    apart = _apart(one.now, other.now, one.at_start)
    if apart and one.in_training and other.in_training and one.in_training[0] == other.in_training[0]:
        # Otherwise it is not training that parted them: rank 0 may have loaded the best weights, or pruned them.
        apart &= _apart(one.in_training[1], other.in_training[1], one.at_start)
    if not apart:
        return False
    # Equal trails are those of a parameter that is averaged, beside others that are not.
    return one.trail == other.trail or set(one.trail).isdisjoint(other.trail)


def _apart(one: Values, other: Values, at_start: Values) -> set[int]:
    """Unlike processors round an update differently, so a gap counts only beside the way that the weights have come."""
    return {
        index
        for index, (a, b, start) in enumerate(zip(one, other, at_start, strict=False))
        if len(a) == len(b) == len(start) and math.dist(a, b) > 1e-3 * math.dist(a, start) + 1e-5 * math.hypot(*a)
    }


def _explain(sample: Sample, rank: int, has_company: bool) -> str:
    if sample.is_prepared:
        remedy = (
            "Call what prepare_model returned, not the module inside it, and give it all that the optimizer trains."
        )
    elif has_company:
        remedy = "Another model is the same on all ranks. To train this one together too, pass it to prepare_model."
    else:
        remedy = (
            "To train one model, use `model = prepare_model(model)`, and call what that returns. With Lightning, pass "
            "strategy=RayDDPStrategy(). With Accelerate, pass the model to accelerator.prepare()."
        )
    own = "If each rank is meant to have its own, as with a probe, call prepare_model(model, parallel_strategy=None)."
    remedies = [own, remedy] if has_company and not (sample.is_prepared or sample.alternates_with) else [remedy, own]
    return (
        f"The ranks have drifted apart: each is training a model of its own. It has {sample.size:,} weights, "
        f"{sample.description}. By step {sample.steps}, rank {rank} has other weights than rank 0, and nothing has "
        "brought them together.\n" + "\n".join(remedies)
    )
