"""Ray's home of `Trial`."""

from skate.tune.experiment.trial import Trial

__all__ = ["Trial"]
