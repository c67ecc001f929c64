"""The HTTP server that agents call. It listens on loopback, and knows each episode by its key."""

import asyncio
import json
import secrets
import socket
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any

from aiohttp import web

from forge.errors import InputError
from forge.images import MAX_BYTES
from forge.rollouts.chat_completions import ApiError, Session, as_events

HOST, MODEL = "127.0.0.1", "policy"
# A request past this could not fit the context, and tokenising it would hold up every other episode.
_SPARE_BYTES, _BYTES_A_TOKEN = 1 << 20, 32

Route = Callable[[Session, Any], Coroutine[Any, Any, web.StreamResponse]]


class Endpoint:
    def __init__(self, max_tokens: int, takes_images: bool = False) -> None:
        self._sessions: dict[str, tuple[Session, Context, set[asyncio.Future[Any]]]] = {}
        self._max_bytes = _SPARE_BYTES + _BYTES_A_TOKEN * max_tokens + takes_images * MAX_BYTES * 4 // 3
        self._routes: dict[str, Route] = {"GET /v1/models": _models, "POST /v1/chat/completions": _chat_completion}
        application = web.Application(client_max_size=self._max_bytes)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # A completion that its client has given up on is not trained.
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self) -> None:
        listener = socket.create_server((HOST, 0))
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, session: Session) -> Iterator[str]:
        """A key that is good within the block. Its requests record their metrics as the block does."""
        key, requests = f"forge-{secrets.token_urlsafe(24)}", set[asyncio.Future[Any]]()
        self._sessions[key] = session, copy_context(), requests
        try:
            yield key
        finally:
            del self._sessions[key]
            for request in requests:
                request.cancel()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        try:
            return await self._answer(request)
        except ApiError as refusal:
            error = refusal
        except InputError as refusal:
            error = ApiError(str(refusal), param="messages")
        except Exception:
            traceback.print_exc()
            error = ApiError(f"the endpoint failed:\n{traceback.format_exc()}", status=500)
        kind = "server_error" if error.status == 500 else "invalid_request_error"
        fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        return web.json_response({"error": fields}, status=error.status)

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        refusal = ApiError("the API key is not that of an episode under way", status=401, code="invalid_api_key")
        if key not in self._sessions:
            raise refusal
        if not (route := self._routes.get(name := f"{request.method} {request.path}")):
            raise ApiError(f"{name} is not served, but only {' and '.join(self._routes)}", 404, code="unknown_url")
        try:
            body = json.loads(await request.read() or "{}")
            json.dumps(body, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair.
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(f"a request may have {self._max_bytes} bytes", 413, code="request_too_large") from None
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the request is not valid JSON in Unicode: {error}") from None
        if key not in self._sessions:
            raise refusal
        session, context, requests = self._sessions[key]
        requests.add(work := asyncio.create_task(route(session, body), context=context.copy()))
        try:
            return await work
        except asyncio.CancelledError:
            if key in self._sessions:
                raise
            raise refusal from None
        finally:
            requests.discard(work)


async def _models(session: Session, body: Any) -> web.StreamResponse:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "forge", "max_model_len": session.max_tokens}
    return web.json_response({"object": "list", "data": [model]})


async def _chat_completion(session: Session, body: Any) -> web.StreamResponse:
    completion = await session.complete(body)
    if not body.get("stream"):
        return web.json_response(completion)
    with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
    return web.Response(text="".join(as_events(completion, with_usage)), content_type="text/event-stream")
