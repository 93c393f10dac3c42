import contextlib

import pytest

from slurm.site import Site, obstacle
from support import until


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.closing(Site(tmp_path_factory.mktemp("slurm"))) as site:
        site.start()
        yield site


@pytest.fixture
def site(_site):
    """However a test's jobs end, they must leave no process on any host."""
    yield _site
    try:
        until(lambda: not _site.processes())
    finally:
        _site.cancel_all()
