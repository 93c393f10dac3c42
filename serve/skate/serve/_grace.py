"""How long a leaving replica or proxy waits for work that might never end, where no limit has been stated.

A request whose client waits for one reply has no limit at all.
"""

LONG_S = 300.0
"""For work that is probably of use: a stream that is in the way, a background task, or a WebSocket's last messages."""
SHORT_S = 20.0
"""For a cancelled request, and for a WebSocket that is idle or in the way."""
