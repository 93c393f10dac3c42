"""The error about an environment."""

__all__ = ["EnvError"]


class EnvError(RuntimeError):
    """An environment raised, or returned something that cannot be learned from."""
