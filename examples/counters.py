"""An actor is an object in a process of its own. It takes one call at a time, so its state needs no lock."""

import skate
from skate.actor import ActorHandle


@skate.remote
class Turnstile:
    def __init__(self) -> None:
        self.visitors = 0

    def admit(self, party: int = 1) -> None:
        self.visitors += party

    def count(self) -> int:
        return self.visitors


@skate.remote
def unload_bus(gate: ActorHandle[object], passengers: int) -> None:
    """A handle can be passed to tasks, which then share the actor."""
    skate.get([gate.admit.remote() for _ in range(passengers)])


skate.init()

north, south = Turnstile.remote(), Turnstile.remote()

# One caller's calls run in order, so `count` sees this party although nothing waited for it.
north.admit.remote(4)
print(f"North gate: {skate.get(north.count.remote())}")

skate.get([unload_bus.remote(south, 50) for _ in range(6)])
print(f"South gate: {skate.get(south.count.remote())}")
