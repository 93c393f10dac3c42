"""Makes the modules that a driver has imported those of its workers too. Any thread may use it."""

from __future__ import annotations

import threading

from skate import _sources
from skate._client.environments import Environments
from skate._client.link import Link
from skate._wire.messages import PinSource


class CodeVersions:
    """A version's sources never change. Reloading an edited module begins a new one, which gets new workers."""

    def __init__(self, link: Link, environments: Environments) -> None:
        self._link, self._environments = link, environments
        self._lock = threading.RLock()
        self._shipped: dict[str, bytes] = {}
        _sources.forget_unloaded()
        _sources.news.clear()
        _sources.news.extend(_sources.imported)

    def catch_up(self) -> None:
        """Call it before work is sent, if there is news. A path stays in the news until the cluster has it."""
        with self._lock:
            while _sources.news:
                if not self._pin(_sources.news[0]):
                    self._environments.next_version()
                    for path in list(_sources.imported):
                        self._pin(path)
                _sources.news.popleft()

    def _pin(self, path: str) -> bool:
        """Return whether the present version had no other source for it."""
        source = _sources.imported[path]
        if self._environments.ships(path):  # workers have a copy of it, or else its user has excluded it
            is_same, self._shipped[path] = self._shipped.get(path, source) == source, source
            return is_same
        return self._link.ask(PinSource(self._environments.base.code_version, path, source)) is None
