"""Makes the modules that a driver has imported those of its workers too. Any thread may use it."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from skate import _sources
from skate._client.environments import Environments
from skate._client.link import Link
from skate._wire.messages import PinSource


class CodeVersions:
    """A version's sources never change. Reloading an edited module begins a new one, which gets new workers."""

    def __init__(self, link: Link, environments: Environments) -> None:
        self._link, self._environments = link, environments
        self._lock = threading.RLock()
        _sources.forget_unloaded()
        _sources.news.clear()
        _sources.news.extend(_sources.imported)

    def catch_up(self) -> None:
        """Call it before work is sent, if there is news. A path stays in the news until the cluster has it."""
        with self._lock:
            while _sources.news:
                if not self._pin([_sources.news[0]]):
                    self._environments.next_version()
                    self._pin(list(_sources.imported))
                _sources.news.popleft()

    def _pin(self, paths: Iterable[str]) -> bool:
        """Return whether the present version had no other source for any of them."""
        version = self._environments.base.code_version
        others = [self._link.ask(PinSource(version, path, _sources.imported[path])) for path in paths]
        return all(other is None for other in others)
