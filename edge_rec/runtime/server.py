"""Serve a recommender over HTTP, with FastAPI and uvicorn."""

import asyncio
import json
import logging
import signal
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from edge_rec import __version__
from edge_rec.core.errors import UserError
from edge_rec.runtime.connections import TimedConnection
from edge_rec.runtime.requests import LONGEST_REQUEST, Answer, RequestHandler

log = logging.getLogger(__name__)

_SECONDS_TO_STOP = 10
_SMALL_FILE, _SHORT_BODY = 8 * 10**6, 4096
"""Bytes. A short request to a small model is answered on the event loop, which is the quickest."""
_MOST_HELD = 4 * LONGEST_REQUEST
"""The most bytes that the bodies of all requests may hold. A short one is always taken."""


# These four only describe the API. `RequestHandler` checks a request, as it does for --stdin.
class RecommendRequest(BaseModel):
    history: list[str | int] = Field(description="Ids or titles, oldest first.")
    k: int | None = Field(None, ge=1, description="How many items to recommend.")
    exclude_seen: bool | None = Field(None, description="Recommend no item of the history.")
    allowed: list[str | int] | None = Field(None, description="Recommend only these.")
    excluded: list[str | int] | None = Field(None, description="Never recommend these.")
    id: str | int | None = Field(None, description="It is repeated in the answer.")


class Item(BaseModel):
    id: str
    title: str
    score: float = Field(description="The item's log-probability.")


class UnknownName(BaseModel):
    name: str
    suggestions: list[str]


class RecommendAnswer(BaseModel):
    items: list[Item]
    unknown: list[UnknownName] = Field(description="The names that are not in the catalogue.")
    fallback: bool = Field(description="Whether these are simply the most popular items.")
    dropped: int = Field(description="How many recent items did not fit the prompt.")
    synthetic: bool
    id: str | int | None = None


def _json(answer: Answer, status: int) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return Response(json.dumps(answer), status, headers, "application/json")


class _Bodies:
    """Reads the bodies of requests, within a limit for each and one for all together."""

    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes | int]:
        """Yield the body, or the status that refuses it. It counts as held until the block ends."""
        chunks, size = list[bytes](), 0
        status = 413 if int(request.headers.get("content-length", 0)) > LONGEST_REQUEST else 0
        try:
            if not status:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size, self._held = size + len(chunk), self._held + len(chunk)
                    if size > LONGEST_REQUEST or (size > _SHORT_BODY and self._held > _MOST_HELD):
                        status = 413 if size > LONGEST_REQUEST else 503
                        break
            body, chunks = status or b"".join(chunks), []
            yield body
        finally:
            self._held -= size


def new_app(
    handler: RequestHandler, model: ThreadPoolExecutor, queue: int, small: bool = False
) -> FastAPI:
    """Build the app. The one thread of `model` ranks, and up to `queue` requests wait for it."""
    app = FastAPI(title="edge-rec", version=__version__, redoc_url=None)
    places, bodies = asyncio.Semaphore(1 + queue), _Bodies()
    schema = {"application/json": {"schema": RecommendRequest.model_json_schema()}}
    refusals = {400: "A bad request", 408: "The request has stalled", 413: "The body is too long"}
    refusals |= {500: "The model has failed", 503: "The queue is full"}

    def respond(body: bytes) -> Response:
        answer = handler.reply(body, "The body")
        if "error" not in answer:
            return _json(answer, 200)
        return _json(answer, 500 if answer["error"] == handler.fault else 400)

    async def respond_in_turn(body: bytes | int) -> Response:
        if body == 413:
            return _json(handler.reply(None, "The body"), 413)
        if isinstance(body, int) or places.locked():
            return _json({"error": "The queue is full. Try again."}, 503)
        async with places:
            if small and len(body) <= _SHORT_BODY:
                await asyncio.sleep(0)  # Others that have arrived take their places, or get 503.
                return respond(body)
            return await asyncio.get_running_loop().run_in_executor(model, respond, body)

    @app.post(
        "/recommend",
        response_model=RecommendAnswer,
        responses={
            status: {"description": f"{text}: see `error`."} for status, text in refusals.items()
        },
        openapi_extra={"requestBody": {"required": True, "content": schema}},
    )
    async def recommend(request: Request) -> Response:
        try:
            async with bodies.read(request) as body:
                return await respond_in_turn(body)
        except ClientDisconnect:
            return _json({"error": "The body was cut short."}, 400)
        except asyncio.CancelledError:  # uvicorn cancels what is left when its time to stop is up.
            return _json({"error": "The server is stopping."}, 503)

    # FastAPI's route describes the API. This one answers, and skips its slower argument handling.
    app.router.routes.insert(0, Route("/recommend", recommend, methods=["POST"]))

    served = handler.describe_model()

    @app.get("/health")
    async def health(response: Response) -> dict[str, str]:
        if handler.fault:
            response.status_code = 500
            return {"status": "failed", "error": handler.fault, **served}
        return {"status": "ok", **served}

    return app


def serve(handler: RequestHandler, file_bytes: int, host: str, port: int, queue: int) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that are under way."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Pass another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, ThreadPoolExecutor(1) as model:
        settings = uvicorn.Config(
            new_app(handler, model, queue, file_bytes <= _SMALL_FILE),
            http=TimedConnection,
            ws="none",
            proxy_headers=False,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_TO_STOP,
        )
        server = uvicorn.Server(settings)
        # uvicorn raises the signal again once it has stopped, which would count as being killed.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.info("Serving on %s. The API is described at %s/docs", address, address)
        server.run([listener])
