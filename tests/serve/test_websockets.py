"""What a WebSocket's handler gets when its client leaves, and its client when the replica does."""

import asyncio

import pytest
from starlette.websockets import WebSocketDisconnect
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from serve.harness import metric, shorten_grace
from skate import serve
from support import until


@serve.deployment(max_ongoing_requests=1)
class Sockets:
    def __init__(self, notes):
        from skate.serve._replica import sockets

        self.notes, sockets._GOODBYE_S = notes, 0.05
        shorten_grace(short_s=0.2)

    async def __call__(self, socket):
        await socket.accept()
        try:
            await getattr(self, socket.url.path[1:])(socket)
        except WebSocketDisconnect as ending:
            await asyncio.sleep(0.1)
            self.notes.add("left", ending.code)

    async def store(self, socket):
        await self.notes.arrival("go")
        while True:
            self.notes.add("stored", (await socket.receive_text()).strip())

    async def tick(self, socket):
        while True:
            await socket.send_text("tick")
            await self.notes.arrival("go")

    async def echo(self, socket):
        while True:
            await socket.send_text(await socket.receive_text())


@pytest.fixture
def address(url, notes):
    serve.run(Sockets.bind(notes))
    return url.replace("http", "ws")


def test_a_slow_handler_gets_every_message_from_before_a_clean_close_even_in_an_update(address, notes):
    with connect(f"{address}/store") as socket:
        for number in range(25):
            socket.send(str(number))
    until(lambda: metric("skate_serve_ongoing_requests") == 0)
    serve.run(Sockets.bind(notes))
    notes.add("go")
    assert notes.wait("left") == ["1000"]
    assert notes["stored"] == [str(number) for number in range(25)]


def test_more_than_a_window_of_messages_arrives_whole(address, notes):
    notes.add("go")
    with connect(f"{address}/store", compression=None) as socket:
        for number in range(200):
            socket.send(str(number).ljust(50_000))
    assert notes.wait("left") == ["1000"]
    assert notes["stored"] == [str(number) for number in range(200)]


def test_a_sender_gets_a_disconnect_and_holds_no_place_until_then(address, notes):
    for _ in range(2):
        with connect(f"{address}/tick") as socket:
            assert socket.recv() == "tick"
    until(lambda: metric("skate_serve_ongoing_requests") == 0)
    notes.add("go")
    assert notes.wait("left", 2) == ["1006"] * 2


def test_a_socket_outlives_an_update_and_is_told_to_reconnect_when_it_is_in_the_way(address, notes):
    with connect(f"{address}/echo") as socket:
        serve.run(Sockets.bind(notes))
        with pytest.raises(TimeoutError):
            socket.recv(timeout=0.6)
        socket.send("still here")
        assert socket.recv() == "still here"
        serve.delete("default")
        with pytest.raises(ConnectionClosed, match="1012"):
            socket.recv()
    assert len(notes["left"]) == 1
