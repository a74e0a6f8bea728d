"""The server's paths, as an ASGI application. No layer lies between a stream and its socket."""

from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from halfbyte._serve import chat, completions
from halfbyte._serve.errors import ApiError, api_error
from halfbyte._serve.exchange import Exchange, Service, Start, error_response, json_response
from halfbyte._serve.guard import Guard


class App:
    def __init__(self, service: Service, guard: Guard) -> None:
        self._service = service
        self._guard = guard
        routes = [
            Route("/v1/completions", _Generating(service, completions.start), methods=["POST"]),
            Route("/v1/chat/completions", _Generating(service, chat.start), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # The router then raises its refusals, and does not send them as plain text.
        try:
            if scope["path"] != "/health":
                self._guard.check(Headers(scope=scope))
            await self._router(scope, receive, send)
        except HTTPException as error:
            message = f"{error.detail}: {scope['method']} {scope['path']:.100}"
            refusal = ApiError(error.status_code, message, headers=error.headers)
            await error_response(refusal)(scope, receive, send)
        except Exception as error:
            await error_response(api_error(error))(scope, receive, send)

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._description()]})

    async def _model(self, request: Request) -> Response:
        self._service.served.check_name(request.path_params["name"])
        return json_response(self._description())

    async def _health(self, request: Request) -> Response:
        if self._service.device_failed:
            raise ApiError(503, "the device has failed; restart the server")
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _description(self) -> dict[str, Any]:
        served = self._service.served
        return {
            "id": served.name,
            "object": "model",
            "created": served.created,
            "owned_by": "halfbyte",
            "max_model_len": served.model.max_context,
        }


class _Generating:
    def __init__(self, service: Service, start: Start) -> None:
        self._service = service
        self._start = start

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self._service, scope, receive, send).run(self._start)
