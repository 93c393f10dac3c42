"""Tune's exception."""

__all__ = ["TuneError"]


class TuneError(Exception):
    """An experiment cannot go on, or some of its trials have failed."""


class _MissingMetricError(TuneError, ValueError, RuntimeError):
    """Programs written for Ray catch any of these, depending on where the metric was named."""
