"""The routes of Ray's Jobs API. Ray's client fails on a reply with a key that it does not know."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from skate._jobs.archives import ARCHIVE_BYTES, TooLargeError
from skate._jobs.history import UnknownJobError
from skate._jobs.manager import JobManager
from skate._jobs.submission import Submission

REQUEST_BYTES = 1024 * 1024
_PAGE_WAIT_S = 1.0

_Endpoint = Callable[[Request], Awaitable[Response]]


class JobRoutes:
    def __init__(self, jobs: JobManager) -> None:
        self._jobs = jobs

    def routes(self) -> list[BaseRoute]:
        table: list[tuple[str, str, _Endpoint]] = [
            ("GET", "/api/packages/gcs/{name}", self._find_upload),
            ("PUT", "/api/packages/gcs/{name}", self._upload),
            ("POST", "/api/jobs/", self._submit),
            ("GET", "/api/jobs/", self._list),
            ("GET", "/api/jobs/{id}", self._describe),
            ("DELETE", "/api/jobs/{id}", self._delete),
            ("POST", "/api/jobs/{id}/stop", self._stop),
            ("GET", "/api/jobs/{id}/outputs", self._outputs),
            ("GET", "/api/jobs/{id}/logs", self._whole_log),
            ("GET", "/api/jobs/{id}/logs/{offset:int}", self._log_page),
        ]
        plain = [Route(path, _with_plain_errors(endpoint), methods=[method]) for method, path, endpoint in table]
        return [*plain, WebSocketRoute("/api/jobs/{id}/logs/tail", self._tail)]

    async def _find_upload(self, request: Request) -> Response:
        return Response(status_code=200 if self._jobs.uploads.can_reuse(request.path_params["name"]) else 404)

    async def _upload(self, request: Request) -> Response:
        await self._jobs.uploads.store(request.path_params["name"], _body(request, ARCHIVE_BYTES))
        return Response()

    async def _submit(self, request: Request) -> Response:
        body = b"".join([chunk async for chunk in _body(request, REQUEST_BYTES)])
        id = self._jobs.submit(Submission.loads(body))
        return _json({"job_id": id, "submission_id": id})

    async def _list(self, request: Request) -> Response:
        return _json(self._jobs.history.all())

    async def _describe(self, request: Request) -> Response:
        return _json(self._jobs.history.find(request.path_params["id"])[1])

    async def _delete(self, request: Request) -> Response:
        await self._jobs.delete(request.path_params["id"])
        return _json({"deleted": True})

    async def _stop(self, request: Request) -> Response:
        return _json({"stopped": self._jobs.stop(request.path_params["id"])})

    async def _outputs(self, request: Request) -> Response:
        return _json(await self._jobs.outputs(request.path_params["id"]))

    async def _whole_log(self, request: Request) -> Response:
        log = self._jobs.log(request.path_params["id"])

        async def document() -> AsyncIterator[str]:
            yield '{"logs": "'
            async for text in log.so_far():
                yield json.dumps(text)[1:-1]
            yield '"}'

        return StreamingResponse(document(), media_type="application/json")

    async def _log_page(self, request: Request) -> Response:
        log = self._jobs.log(request.path_params["id"])
        return _json(await log.page(request.path_params["offset"], _PAGE_WAIT_S))

    async def _tail(self, socket: WebSocket) -> None:
        try:
            log = self._jobs.log(socket.path_params["id"])
        except UnknownJobError as error:
            await socket.send_denial_response(PlainTextResponse(str(error), 404))
            return
        await socket.accept()
        departure = asyncio.create_task(_departure(socket))
        with contextlib.suppress(WebSocketDisconnect):
            page = await log.page(0, 0)
            while not departure.done():
                if page.text:
                    await socket.send_text(page.text)
                if page.is_last:
                    await socket.close()
                    break
                page = await log.page(page.offset, _PAGE_WAIT_S)
        departure.cancel()


async def _departure(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass


def _with_plain_errors(endpoint: _Endpoint) -> _Endpoint:
    @functools.wraps(endpoint)
    async def answer(request: Request) -> Response:
        try:
            return await endpoint(request)
        except UnknownJobError as error:
            return PlainTextResponse(str(error), 404)
        except TooLargeError as error:
            return PlainTextResponse(str(error), 413)
        except (ValueError, ClientDisconnect) as error:
            return PlainTextResponse(str(error), 400)
        except OSError as error:
            return PlainTextResponse(f"The head could not do that: {error}", 500)

    return answer


async def _body(request: Request, limit_bytes: int) -> AsyncIterator[bytes]:
    too_large = TooLargeError(f"This request's body is over the limit of {limit_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large
    size_bytes = 0
    async for chunk in request.stream():
        if (size_bytes := size_bytes + len(chunk)) > limit_bytes:
            raise too_large
        yield chunk


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
