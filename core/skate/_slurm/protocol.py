"""What the launcher and its agents say to each other, through the standard input and output that srun carries.

Every agent is sent a line of `Orders`, and later a line with the head's address. The end of its input tells it to stop,
so no cluster outlives its launcher. An agent reports in lines of words: the mark, an event, its host, and details.
"""

from __future__ import annotations

from typing import Any

import msgspec

MARK = "skate-slurm"
"""A site's task prolog may print too."""
JOINED, SIGNALLED, ENDED = "joined", "signalled", "ended"


class Orders(msgspec.Struct):
    token: str
    head: str
    """The host that is to run it."""
    options: dict[str, Any]
    memory_bytes: dict[str, int]
    interface: str | None
    patience_s: float
    variables: dict[str, str]
    """Slurm's, as the job has them."""
