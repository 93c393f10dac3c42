import pytest
from click.testing import CliRunner

import skate
import support
from skate._cli.commands import skate as commands
from skate.cluster_utils import Cluster


@pytest.fixture(autouse=True, scope="module")
def _helpers_travel_by_value(request):
    with support.by_value(support, request.module):
        yield


@pytest.fixture(params=["private", "two nodes"])
def anywhere(request):
    """Two CPUs, which on a started cluster are not on the driver's node."""
    if request.param == "private":
        with skate.init("local", num_cpus=2, num_gpus=0):
            yield
        return
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as nodes:
        nodes.add_node(num_cpus=2)
        with skate.init(nodes.address):
            yield


@pytest.fixture
def command():
    def run(*arguments, code=0):
        result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run
