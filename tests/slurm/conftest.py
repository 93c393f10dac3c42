import contextlib

import pytest

from slurm.site import Site, obstacle
from support import until


def _started(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.closing(Site(tmp_path_factory.mktemp("slurm"))) as site:
        site.start()
        yield site


_site = pytest.fixture(_started, scope="module", name="_site")
own_site = pytest.fixture(_started, name="own_site")
"""For a test that breaks it."""


@pytest.fixture
def site(_site):
    """However a test's jobs end, they must leave no process on any host."""
    yield _site
    try:
        until(lambda: not _site.processes())
    finally:
        _site.cancel_all()
