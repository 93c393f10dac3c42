"""FastAPI and other ASGI apps, and WebSockets."""

import asyncio
import contextlib
import contextvars
import sqlite3
import threading

import httpx
import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, WebSocket, WebSocketDisconnect
from fastapi.middleware.cors import CORSMiddleware
from pydantic import BaseModel
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from serve.harness import Notes, fetch
from skate import serve
from skate.serve._proxy.server import Server
from skate.serve._replica.ingress import prepare
from skate.serve.exceptions import RayServeException
from support import run_script


class Item(BaseModel):
    name: str
    count: int = 1


def shop(notes):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"till": "open"}
        notes.add("lifespan ended")

    app, router = FastAPI(lifespan=lifespan, debug=True), APIRouter()
    app.state.lock, user = threading.Lock(), contextvars.ContextVar("user", default="nobody")
    app.add_middleware(CORSMiddleware, allow_origins=["*"])

    @app.middleware("http")
    async def stamp(request, call_next):
        reply = await call_next(request)
        reply.headers["x-stamp"] = user.get()
        return reply

    @app.get("/till")
    def till(request: Request):
        with request.app.state.lock:
            return request.state.till

    @serve.deployment
    @serve.ingress(app)
    class Shop:
        def __init__(self, price):
            self.price = price

        @app.post("/items/{shelf}", status_code=201, tags=["items"])
        def add(self, shelf: int, item: Item, tax: float = Depends(lambda: 2)) -> Item:
            return Item(name=f"{item.name}@{shelf}", count=item.count * self.price * tax)

        @router.get("/price")
        async def quote(self, fail: str = ""):
            if fail:
                raise HTTPException(418) if fail == "politely" else ValueError("secret")
            return self.price

        @app.get("/this")
        def named_otherwise(this, times: int = 2):
            return this.price * times

        @classmethod
        @app.get("/class")
        def of_the_class(cls):
            return cls.__name__

        @staticmethod
        @app.get("/static")
        def static(word):
            return word

        @app.get("/bare/{word}")
        def without_an_instance(word):
            return word

        @app.websocket("/talk")
        async def talk(self, socket: WebSocket):
            if socket.query_params.get("refuse"):
                return await socket.close()
            await socket.accept(subprotocol=next(iter(socket.scope["subprotocols"]), None))
            try:
                while (text := await socket.receive_text()) != "bye":
                    await socket.send_bytes(text.encode() * (self.price // len(text.strip()[:1])))
                await socket.close(4000, "as asked")
            except WebSocketDisconnect as ending:
                notes.add("left", ending.code)

        def __del__(self):
            notes.add("deleted")

    app.include_router(router, prefix="/v1")
    return Shop.bind(3)


@pytest.fixture(scope="module")
def shop_notes(served, tmp_path_factory):
    serve.run(shop(notes := Notes(tmp_path_factory.mktemp("shop"))), name="shop", route_prefix="/shop")
    return notes


@pytest.fixture
def client(shop_notes, served):
    with httpx.Client(base_url=f"{served}/shop", trust_env=False) as client:
        yield client


@pytest.fixture
def talk(shop_notes, served):
    return f"{served.replace('http', 'ws')}/shop/talk"


def test_routes_may_be_methods_or_functions(client):
    reply = client.post("/items/7", json={"name": "tea"})
    assert (reply.status_code, reply.json()) == (201, {"name": "tea@7", "count": 6})
    assert client.get("/v1/price").json() == 3
    assert client.get("/till").json() == "open"
    assert client.post("/items/x", json={}).status_code == 422
    assert serve.get_app_handle("shop").quote.remote().result() == 3


def test_a_method_may_call_its_instance_anything(client):
    paths = ("/this", "/class", "/static?word=a", "/bare/b")
    assert [client.get(path).json() for path in paths] == [6, "Shop", "a", "b"]


def test_a_fastapi_that_hides_its_routes_otherwise_is_named():
    app = FastAPI()
    app.routes.append(type("Nested", (), {"__module__": "fastapi.routing"})())
    with pytest.raises(RayServeException, match=r"Nested.original_router, which is missing or different in fastapi \d"):
        prepare(app, object())


def test_a_uvicorn_that_makes_websockets_otherwise_is_named():
    async def main():
        Server(FastAPI(), print, ws=lambda: None, log_config=None)

    with pytest.raises(RayServeException, match=r"ws_protocol_class, which is missing or different in uvicorn \d"):
        asyncio.run(main())


def test_middleware_runs(client):
    headers = client.get("/till", headers={"origin": "http://localhost"}).headers
    assert (headers["x-stamp"], headers["access-control-allow-origin"]) == ("nobody", "*")


def test_the_openapi_page_knows_its_prefix_and_not_self(client):
    assert "/shop/openapi.json" in client.get("/docs").text
    schema = client.get("/openapi.json").json()
    assert [parameter["name"] for parameter in schema["paths"]["/items/{shelf}"]["post"]["parameters"]] == ["shelf"]
    assert [parameter["name"] for parameter in schema["paths"]["/v1/price"]["get"]["parameters"]] == ["fail"]
    assert schema["servers"] == [{"url": "/shop"}]


def test_even_a_debug_app_shows_no_traceback(client):
    assert client.get("/v1/price?fail=politely").status_code == 418
    reply = client.get("/v1/price?fail=badly")
    assert (reply.status_code, reply.text) == (500, "Internal Server Error")


def test_a_websocket_carries_messages_both_ways(talk):
    with connect(talk, subprotocols=["chat"], max_size=None, compression=None) as socket:
        assert socket.subprotocol == "chat"
        assert socket.response.headers["x-request-id"]
        for text in ["a", *["b" * 300_000] * 8, "c"]:
            socket.send(text)
            assert socket.recv() == text.encode() * 3
        socket.send("bye")
        with pytest.raises(ConnectionClosed, match=r"4000 .* as asked"):
            socket.recv()


def test_a_websocket_handler_hears_its_client_leave(talk, shop_notes):
    with connect(talk) as socket:
        socket.close(4001)
    assert shop_notes.wait("left") == ["4001"]


def test_a_websocket_whose_handler_fails_is_closed(talk):
    with connect(talk) as socket, pytest.raises(ConnectionClosed, match="1011"):
        socket.send(" ")
        socket.recv()


@pytest.mark.parametrize(("change", "status"), [("/shop/talk?refuse=1", 403), ("/nowhere", 404)])
def test_a_websocket_can_be_refused(talk, change, status):
    with pytest.raises(InvalidStatus, match=str(status)), connect(talk.replace("/shop/talk", change)):
        pass


def test_deleting_ends_the_lifespan_and_runs_the_finalizer_once(url, notes):
    serve.run(shop(notes))
    serve.delete("default")
    assert len(notes["lifespan ended"]) == len(notes["deleted"]) == 1


def test_a_lifespan_that_fails_fails_the_deployment(url):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        raise OSError("no database")
        yield

    ingress = serve.ingress(FastAPI(lifespan=lifespan))(type("Empty", (), {}))
    with pytest.raises(RuntimeError, match="OSError: no database"):
        serve.run(serve.deployment(ingress, max_constructor_retry_count=1).bind())


def test_a_function_can_make_a_bare_asgi_app(url):
    def make():
        database = sqlite3.connect(":memory:")

        async def app(scope, receive, send):
            assert scope["type"] == "http"
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"%d" % database.execute("select 7").fetchone()})

        return app

    serve.run(serve.deployment(serve.ingress(make)(type("Bare", (), {}))).bind())
    assert fetch() == (200, "7")


UNPICKLABLE = """
import sqlite3, urllib.request
from fastapi import FastAPI
from skate import serve

app = FastAPI()
app.state.database = database = sqlite3.connect(":memory:", check_same_thread=False)

@app.get("/")
def seven():
    return database.execute("select 7").fetchone()

def main(deployment):
    serve.run(deployment.bind(), port=0)
    print(urllib.request.urlopen(serve.get_url()).read())
"""
DEPLOYMENT = "@serve.deployment\n@serve.ingress(app)\nclass Api: pass\n"


@pytest.mark.parametrize(
    "script",
    [
        f"{UNPICKLABLE}{DEPLOYMENT}if __name__ == '__main__': main(Api)",
        f"from library import app, main, serve\n{DEPLOYMENT}main(Api)",
        "from whole import Api, main\nmain(Api)",
    ],
    ids=["guarded script", "imported app", "imported deployment"],
)
def test_an_app_that_cannot_be_pickled_is_imported(tmp_path, script):
    (tmp_path / "library.py").write_text(UNPICKLABLE)
    (tmp_path / "whole.py").write_text(UNPICKLABLE + DEPLOYMENT)
    assert "b'[7]'" in run_script(tmp_path, script).stdout


def test_a_script_that_can_be_neither_pickled_nor_imported_is_told_what_to_do(tmp_path):
    result = run_script(tmp_path, f"{UNPICKLABLE}{DEPLOYMENT}main(Api)", check=False)
    assert "Cannot send Api to its replicas: cannot pickle 'sqlite3.Connection'" in result.stderr
    assert "lifespan" in result.stderr
