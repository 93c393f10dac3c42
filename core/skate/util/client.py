"""What programs ask to learn whether they run through Ray Client. Skate has no such mode."""

__all__ = ["ray"]


class _Client:
    def is_connected(self) -> bool:
        """Always false. A driver that joins by a `ray://` address is an ordinary one, with a node of its own."""
        return False


ray = _Client()
