"""What every trainer has, whatever its framework."""

from __future__ import annotations


class Trainer:
    """Runs one function on a group of workers."""
