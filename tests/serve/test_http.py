"""Plain handlers over real HTTP."""

import asyncio
import contextlib
import dataclasses
import datetime
import hashlib
import os
import re
import socket
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from serve.harness import Notes, connect, fetch, metric, read_all
from skate import serve
from support import until


@dataclasses.dataclass
class Point:
    x: int


RESULTS = {
    "text": ("héllo", "text/plain; charset=utf-8", "héllo".encode()),
    "bytes": (b"\x00\xff", "text/plain", b"\x00\xff"),
    "none": (None, "text/plain", b""),
    "dict": ({"a": [1, None]}, "application/json", b'{"a":[1,null]}'),
    "numpy": ({"a": np.eye(1), "b": np.float32(0.5)}, "application/json", b'{"a":[[1.0]],"b":0.5}'),
    "keys": ({np.int64(1): np.arange(2)}, "application/json", b'{"1":[0,1]}'),
    "objects": ([Point(np.int8(1)), datetime.date(2020, 1, 2)], "application/json", b'[{"x":1},"2020-01-02"]'),
    "nan": ({"NaN": [float("nan"), 0.1, -float("inf")]}, "application/json", b'{"NaN":[null,0.1,null]}'),
    "nan in arrays": ({np.int8(1): np.array([np.nan, 2])}, "application/json", b'{"1":[null,2.0]}'),
    "large": ("x" * 3_000_000, "text/plain; charset=utf-8", b"x" * 3_000_000),
}


@serve.deployment(max_ongoing_requests=10)
class Site:
    async def __call__(self, request):
        notes = Notes(Path(request.headers.get("notes", "")))
        return await getattr(self, request.url.path.split("/")[2])(request, notes)

    async def result(self, request, notes):
        return RESULTS[request.query_params["name"]][0]

    async def echo(self, request, notes):
        seen = {name: request.scope[name] for name in ("method", "path", "root_path", "scheme")}
        return seen | {
            "query": dict(request.query_params),
            "body": (await request.body()).decode(),
            "client": request.client.host,
            "ids": [serve.get_request_id(), request.headers["x-request-id"]],
            "headers": list(request.headers),
        }

    async def custom(self, request, notes):
        return Response(b"made", 201, {"x-note": request.query_params.get("note", ""), "date": "today"})

    async def short(self, request, notes):
        return Response(b"abc", headers={"content-length": "5"})

    async def broken(self, request, notes):
        raise {"value": ValueError, "exit": SystemExit, "cancel": asyncio.CancelledError}[request.url.query]("secret")

    async def digest(self, request, notes):
        digest, largest = hashlib.sha256(), 0
        async for piece in request.stream():
            notes.add("piece")
            digest.update(piece)
            largest = max(largest, len(piece))
        return [digest.hexdigest(), largest]

    async def events(self, request, notes):
        async def produce():
            await notes.arrival("first")
            yield "data: 1\n\n"
            notes.wait("second")  # blocks the loop, as a model's step would
            yield "data: 2\n\n"

        return StreamingResponse(produce(), media_type="text/event-stream")

    async def endless(self, request, notes):
        def produce():
            try:
                while True:
                    notes.add("made")
                    yield bytes(2**16)
            finally:
                notes.add("closed")

        return produce()

    async def halfway(self, request, notes):
        async def produce():
            yield "some"
            raise ValueError("secret")

        return produce()

    async def lines(self, request, notes):
        return (item for item in ["a", b"b", {"c": 1}])

    async def hang(self, request, notes):
        notes.add("began")
        try:
            await notes.arrival("never")
        except asyncio.CancelledError:
            notes.add("cancelled")
            raise

    async def background(self, request, notes):
        async def afterwards():
            await notes.arrival("go")
            notes.add("done")

        return Response("early", background=BackgroundTask(afterwards))


@pytest.fixture(scope="module")
def _site(served):
    serve.run(Site.bind(), name="site", route_prefix="/site")


@pytest.fixture
def site(_site, served, tmp_path):
    with httpx.Client(
        base_url=f"{served}/site", headers={"notes": str(tmp_path)}, timeout=30, trust_env=False
    ) as client:
        yield client


def head(path, tmp_path, *lines, method="GET"):
    return "\r\n".join(
        [f"{method} /site/{path} HTTP/1.1", "host: [::1]:80", f"notes: {tmp_path}", *lines, "", ""]
    ).encode()


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_becomes_a_reply(site, name):
    reply = site.get("/result", params={"name": name})
    assert (reply.status_code, reply.headers["content-type"], reply.content) == (200, *RESULTS[name][1:])


def test_the_handler_sees_the_request(site):
    seen = site.put("/echo/a%20b", params={"q": "é"}, content="body").json()
    assert seen["method"] == "PUT"
    assert (seen["path"], seen["root_path"]) == ("/site/echo/a b", "/site")
    assert (seen["query"], seen["body"], seen["client"]) == ({"q": "é"}, "body", "127.0.0.1")


def test_a_local_reverse_proxy_is_believed(site):
    seen = site.get("/echo", headers={"x-forwarded-for": "192.0.2.7", "x-forwarded-proto": "https"}).json()
    assert (seen["client"], seen["scheme"]) == ("192.0.2.7", "https")


def test_each_request_has_an_id(site):
    replies = [
        site.get("/echo", headers=headers) for headers in ({}, {}, {"x-request-id": "a b"}, {"x-request-id": "x"})
    ]
    ids = [reply.headers["x-request-id"] for reply in replies]
    assert [reply.json()["ids"] for reply in replies] == [[id, id] for id in ids]
    assert len(set(ids)) == 4
    assert ids[2] != "a b"
    assert ids[3] == "x"


def test_a_response_passes_through(site):
    reply = site.get("/custom?note=hi")
    assert (reply.status_code, reply.headers["x-note"], reply.text) == (201, "hi", "made")
    assert len(reply.headers.get_list("date")) == 1
    reply = site.head("/custom")
    assert (reply.headers["content-length"], reply.content) == ("4", b"")
    assert site.get("/custom").text == "made"


@pytest.mark.parametrize("path", ["broken?value", "broken?exit", "broken?cancel", "short", "custom?note=a%0d%0ab:%20c"])
def test_a_failure_is_a_500_that_shows_nothing(site, path):
    reply = site.get(f"/{path}")
    assert (reply.status_code, reply.text) == (500, "Internal Server Error")
    assert site.get("/custom").status_code == 201


def test_a_failure_in_a_stream_breaks_it_off(site):
    with pytest.raises(httpx.TransportError):
        site.get("/halfway")


def test_a_generator_is_streamed(site):
    assert site.get("/lines").text == 'ab{"c":1}\n'


def test_each_event_arrives_before_the_next_is_made(site, notes):
    with site.stream("GET", "/events") as reply:
        notes.add("first")
        pieces = reply.iter_text()
        assert next(pieces) == "data: 1\n\n"
        notes.add("second")
        assert list(pieces) == ["data: 2\n\n"]


def test_an_upload_streams_through(site, notes):
    block = os.urandom(2**20)

    def upload():
        yield block
        notes.wait("piece")
        yield from [block] * 63

    digest, largest = site.post("/digest", content=upload()).json()
    assert digest == hashlib.sha256(block * 64).hexdigest()
    assert largest < 2**21


def test_an_upload_that_is_not_read_is_not_buffered(site, tmp_path, notes):
    with connect(head("hang", tmp_path, f"content-length: {2**29}", method="POST")) as connection:
        notes.wait("began")
        connection.settimeout(0.5)
        with pytest.raises(TimeoutError):
            connection.sendall(bytes(2**26))


def test_a_reader_that_pauses_holds_the_producer_and_its_leaving_ends_it(site, tmp_path, notes):
    with connect(head("endless", tmp_path)) as connection:
        counts = [len(notes.wait("made"))]
        until(lambda: time.sleep(0.2) or counts.append(len(notes["made"])) or counts[-1] == counts[-2])
        assert counts[-1] < 400
        while len(notes["made"]) < counts[-1] + 100:
            connection.recv(2**20)
    notes.wait("closed")


def test_a_disconnect_cancels_the_handler(site, tmp_path, notes):
    with connect(head("hang", tmp_path)):
        notes.wait("began")
    notes.wait("cancelled")
    assert metric("skate_serve_http_requests_total", application="site", status="499") >= 1


def test_a_background_task_outlives_its_reply(site, tmp_path, notes):
    assert read_all(connect(head("background", tmp_path, "connection: close"))).endswith(b"early")
    notes.add("go")
    notes.wait("done")


def test_pipelined_requests_are_answered_in_order(site, tmp_path):
    requests = [head(f"custom?note={number}", tmp_path) for number in range(1000)]
    lost = b"GET /nowhere HTTP/1.1\r\nhost: a\r\n\r\n" * 2000
    connection = connect()
    connection.sendall(b"".join(requests) + lost + head("custom", tmp_path, "connection: close"))
    received = read_all(connection)
    assert re.findall(rb"x-note: (\d+)", received) == [b"%d" % number for number in range(1000)]
    assert received.count(b"HTTP/1.1 404") == 2000
    assert received.endswith(b"made")


def test_a_request_may_arrive_a_byte_at_a_time(site, tmp_path):
    connection = connect()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    lines = ("transfer-encoding: chunked", "connection: close")
    for byte in head("echo", tmp_path, *lines, method="POST") + b"2\r\nab\r\n1\r\nc\r\n0\r\ntrailer: x\r\n\r\n":
        connection.send(bytes([byte]))
    received = read_all(connection)
    assert b'"body":"abc"' in received
    assert b"trailer" not in received


def test_a_client_that_expects_100_is_told_to_continue(site, tmp_path):
    lines = ("content-length: 3", "expect: 100-continue", "connection: close")
    connection = connect(head("echo", tmp_path, *lines, method="POST"))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b"abc")
    assert b'"body":"abc"' in read_all(connection)


def test_an_offer_of_http_2_is_declined_and_the_body_kept(site, tmp_path):
    lines = ("content-length: 3", "connection: upgrade, close", "upgrade: h2c")
    assert b'"body":"abc"' in read_all(connect(head("echo", tmp_path, *lines, method="POST") + b"abc"))


def test_an_old_client_gets_a_stream_without_chunks(site):
    assert read_all(connect(b"GET /site/lines HTTP/1.0\r\n\r\n")).endswith(b'\r\n\r\nab{"c":1}\n')


def test_an_early_reply_leaves_the_connection_usable(site):
    assert site.post("/custom", content=bytes(2**24)).status_code == 201
    assert site.get("/custom").status_code == 201


def test_the_longest_prefix_of_whole_segments_wins(site, url):
    @serve.deployment
    def root():
        return "root"

    @serve.deployment
    def deep(request):
        return "deep"

    assert fetch("/other")[0] == 404
    serve.run(root.bind())
    serve.run(deep.bind(), name="deep", route_prefix="/site/é")
    paths = ["/", "/sites", "/site/%C3%A9", "/site/%C3%A9/x?y", "/site/custom", "http://a/site/custom?b"]
    assert [fetch(path)[1] for path in paths] == ["root", "root", "deep", "deep", "made", "made"]
    assert httpx.get(f"{url}/-/routes").json() == {"/": "default", "/site": "site", "/site/é": "deep"}
    assert fetch("/-/healthz") == (200, "success")
    with pytest.raises(serve.exceptions.RayServeException, match="'site' has the route prefix '/site'"):
        serve.run(root.bind(), name="third", route_prefix="/site")
    serve.delete("deep")
    assert list(serve.status().applications) == ["site", "default"]
    assert fetch("/site/%C3%A9")[0] == 500


def test_metrics_give_rate_latency_errors_and_queue_depth(url, notes, later):
    @serve.deployment(max_ongoing_requests=1)
    async def gated(request):
        await notes.arrival("go")
        return 1 / int(request.url.query)

    serve.run(gated.bind())
    replies = [later(fetch, f"/?{number}") for number in range(4)]
    own = {"application": "default"}
    until(lambda: metric("skate_serve_queued_requests", **own) == 3)
    until(lambda: metric("skate_serve_ongoing_requests", **own) == metric("skate_serve_replicas", **own) == 1)
    notes.add("go")
    assert [reply.result()[0] for reply in replies] == [500, 200, 200, 200]
    assert metric("skate_serve_http_requests_total", status="200", **own) == 3
    assert metric("skate_serve_http_requests_total", status="500", **own) == 1
    assert metric("skate_serve_http_latency_seconds_bucket", le="+Inf", **own) == 4
    assert metric("skate_serve_http_latency_seconds_sum", **own) > 0
    assert metric("skate_serve_replica_requests_total", outcome="error", deployment="gated") == 1


def test_by_default_http_is_bounded_and_handles_are_not(url, notes):
    @serve.deployment
    async def gated(request):
        await notes.arrival("go")

    handle = serve.run(gated.bind())
    calls = [handle.remote(None) for _ in range(1500)]
    with contextlib.ExitStack() as stack:
        for _ in range(1006):
            stack.enter_context(connect(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n", url))
        until(lambda: metric("skate_serve_http_requests_total", application="default", status="503"))
    notes.add("go")
    assert [call.result() for call in calls] == [None] * 1500
