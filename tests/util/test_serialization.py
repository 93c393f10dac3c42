import io
import threading

import pytest

import skate
from skate.util import deregister_serializer, inspect_serializability, register_serializer

pytestmark = pytest.mark.conformance


class Connection:
    def __init__(self, url):
        self.url = url
        self.lock = threading.Lock()


def test_a_registered_serializer_is_used_until_it_is_deregistered(either):
    read_url = skate.remote(lambda connections: connections[0].url)
    register_serializer(Connection, serializer=lambda connection: connection.url, deserializer=Connection)
    try:
        assert skate.get(read_url.remote([Connection("db")])) == "db"
        assert skate.get(skate.put(Connection("db"))).url == "db"
    finally:
        deregister_serializer(Connection)
    with pytest.raises(TypeError, match="lock"):
        skate.put(Connection("db"))


def test_a_serializer_that_would_never_be_used_is_refused():
    with pytest.raises(ValueError, match="dict"):
        register_serializer(dict, serializer=repr, deserializer=eval)


@pytest.mark.parametrize("wrap", [lambda function: function, skate.remote])
def test_inspection_finds_the_culprit(wrap):
    connection, report = Connection("db"), io.StringIO()

    def query():
        return connection.url

    passed, (failure,) = inspect_serializability(wrap(query), print_file=report)
    assert not passed
    assert (failure.obj, failure.name, failure.parent) == (connection.lock, "lock", connection)
    assert "query -> variable connection.lock is a _thread.lock" in report.getvalue()


def test_inspection_stops_at_the_given_depth():
    _, (failure,) = inspect_serializability({"db": Connection("db")}, name="config", depth=1)
    assert failure.path == "config['db']"


def test_inspection_passes_a_plain_value(capsys):
    assert inspect_serializability([1], name="numbers") == (True, set())
    assert capsys.readouterr().out == "numbers can be serialized.\n"
