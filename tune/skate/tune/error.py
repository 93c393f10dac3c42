"""Tune's exception."""

__all__ = ["TuneError"]


class TuneError(Exception):
    """An experiment cannot go on, or some of its trials have failed."""
