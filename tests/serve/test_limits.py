"""Overload, oversized requests and slow clients."""

import asyncio
import contextlib
import time

import httpx
import pytest

from serve.harness import connect, fetch, metric, read_all
from skate import serve
from support import until

HTTP_OPTIONS = {
    "max_body_bytes": 2**20,
    "max_header_bytes": 4096,
    "client_timeout_s": 1,
    "keep_alive_timeout_s": 1.5,
    "request_timeout_s": 3,
    "root_path": "/outer",
    "forwarded_allow_ips": "192.0.2.1",
}


@pytest.fixture(scope="module")
def sizes(served):
    @serve.deployment
    async def sizes(request):
        if request.url.query == "where":
            return [request.url.path, request.scope["root_path"], request.client.host]
        return len(await request.body())

    serve.run(sizes.bind(), name="sizes", route_prefix="/sizes")


def status_of(data):
    return int(read_all(connect(data)).split()[1])


CHUNKED = b"POST /sizes HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n"
REFUSED = {
    "declared body": (b"POST /sizes HTTP/1.1\r\nhost: a\r\ncontent-length: 1048577\r\n\r\n", 413),
    "sent body": (b"POST /sizes HTTP/1.1\r\nhost: a\r\ncontent-length: 9000000\r\n\r\n" + bytes(9_000_000), 413),
    "chunked body": (CHUNKED + (b"10000\r\n" + bytes(2**16) + b"\r\n") * 17, 413),
    "many headers": (b"GET /sizes HTTP/1.1\r\nhost: a\r\n" + b"a: b\r\n" * 1000 + b"\r\n", 431),
    "endless header": (b"GET /sizes HTTP/1.1\r\nhost: a\r\na: " + b"b" * 5000, 431),
    "endless trailer": (CHUNKED + b"0\r\na: " + b"b" * 900_000, 431),
    "long url": (b"GET /" + b"a" * 5000 + b" HTTP/1.1\r\nhost: a\r\n\r\n", 414),
    "nonsense": (b"\x16\x03\x01 hello\r\n\r\n", 400),
    "two lengths": (b"POST /sizes HTTP/1.1\r\nhost: a\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n", 400),
    "no host": (b"GET /sizes HTTP/1.1\r\n\r\n", 400),
    "two hosts": (b"GET /sizes HTTP/1.1\r\nhost: a\r\nHost: a\r\n\r\n", 400),
    "two hosts of an old client": (b"GET /sizes HTTP/1.0\r\nhost: a\r\nhost: b\r\n\r\n", 400),
    "path in the host": (b"GET /sizes HTTP/1.1\r\nhost: a/b\r\n\r\n", 400),
    "socket without a host": (b"GET /sizes HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n", 400),
    "unknown coding": (CHUNKED.replace(b"chunked", b"gzip, chunked") + b"0\r\n\r\n", 501),
    "bad chunk": (CHUNKED + b"zz\r\n", 400),
    "tunnel": (b"CONNECT localhost:1 HTTP/1.1\r\nhost: a\r\n\r\n", 400),
    "stalled head": (b"GET /sizes HTTP/1.1\r\nhost: a\r\na: ", 408),
    "stalled small body": (b"POST /sizes HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nabc", 408),
    "stalled stream": (CHUNKED + b"1\r\na\r\n", 408),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_request_past_a_limit_is_refused(sizes, case):
    data, status = REFUSED[case]
    assert status_of(data) == status
    until(lambda: metric("skate_serve_ongoing_requests") == 0)


def test_a_request_at_the_limits_is_served(sizes):
    assert fetch("/sizes", bytes(2**20), {"a": "b" * 3900}) == (200, str(2**20))


def test_good_requests_before_a_bad_one_are_answered(sizes):
    received = read_all(connect(b"GET /sizes HTTP/1.1\r\nhost: a\r\n\r\n\x00"))
    assert received.index(b"HTTP/1.1 200") < received.index(b"HTTP/1.1 400")


def test_a_head_cannot_be_trickled_for_ever(sizes):
    with connect(b"GET /sizes HTTP/1.1\r\nhost: a\r\n") as connection:
        connection.settimeout(0.1)
        received = b""
        while not received:
            connection.sendall(b"a: b\r\n")
            with contextlib.suppress(TimeoutError):
                received = connection.recv(100)
    assert received.startswith(b"HTTP/1.1 408")


def test_an_idle_connection_is_closed(sizes):
    silent, used = connect(), connect(b"GET /sizes HTTP/1.1\r\nhost: a\r\n\r\n")
    assert read_all(silent) == b""
    assert read_all(used).count(b"HTTP/1.1") == 1


def test_the_root_path_applies_and_strangers_are_not_believed(sizes):
    reply = fetch("/sizes?where", headers={"x-forwarded-for": "192.0.2.9"})
    assert reply == (200, '["/outer/sizes","/outer/sizes","127.0.0.1"]')


def test_a_client_that_reads_nothing_is_dropped(url, notes):
    @serve.deployment
    async def flood():
        try:
            while True:
                yield bytes(2**16)
        finally:
            notes.add("ended")

    serve.run(flood.bind())
    with connect(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n"):
        notes.wait("ended")
        assert metric("skate_serve_http_requests_total", application="default", status="499") == 1


def test_the_timeout_covers_running_and_queued_requests(url, notes, later):
    @serve.deployment(max_ongoing_requests=1)
    async def slow(request):
        try:
            await asyncio.sleep(float(request.url.query))
        except asyncio.CancelledError:
            notes.add("cancelled")
            raise

    serve.run(slow.bind())
    began = time.monotonic()
    assert [reply.result()[0] for reply in [later(fetch, "/?100") for _ in range(3)]] == [408] * 3
    assert time.monotonic() - began >= 2.9
    notes.wait("cancelled")
    assert fetch("/?0")[0] == 200


def test_overload_is_refused_from_a_bounded_queue(url, notes, later):
    @serve.deployment(max_ongoing_requests=2, max_queued_requests=3)
    async def gated(request):
        await notes.arrival("go")

    handle = serve.run(gated.bind())
    accepted = [later(fetch) for _ in range(5)]
    until(lambda: metric("skate_serve_queued_requests", application="default") == 3)
    reply = httpx.get(url)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    calls = [handle.remote(None) for _ in range(6)]
    with pytest.raises(serve.exceptions.BackPressureError, match="queue of 3 is full"):
        calls.pop().result()
    notes.add("go")
    assert [reply.result()[0] for reply in accepted] == [200] * 5
    assert [call.result() for call in calls] == [None] * 5


def test_overload_further_down_is_a_503_too(url, notes):
    @serve.deployment(max_ongoing_requests=1, max_queued_requests=1)
    async def inner():
        await notes.arrival("go")

    @serve.deployment
    class Outer:
        def __init__(self, inner):
            self.inner = inner

        async def __call__(self):
            await [self.inner.remote() for _ in range(3)][-1]

    serve.run(Outer.bind(inner.bind()))
    assert fetch()[0] == 503
    notes.add("go")
