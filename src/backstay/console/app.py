"""The admin port's routes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client.exposition import choose_encoder
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from backstay import __version__
from backstay.config.schema import Config
from backstay.console.adviser import Adviser
from backstay.console.follower import Follower
from backstay.console.guard import Refusal, refusal
from backstay.console.metrics import Scrape
from backstay.console.report import StatusReport, why_not_ready
from backstay.records.reload import Reloaded
from backstay.records.status import GatewayStatus, SplitStatus

_INDEX = f"""Backstay {__version__}, admin port

/api/status        replicas, lanes, tenants and totals
/api/drain         POST: stop new requests to a replica
/api/undrain       POST: let it take them again
/api/rollback      POST: send a model's new requests to its earlier version
/api/rollback/undo POST: split them by weight again
/api/reload        POST: apply the config file anew
/metrics           Prometheus metrics
/healthz           whether the control process is alive
/api/openapi.json  these routes and their schemas
"""


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


class Health(msgspec.Struct):
    status: str


def admin_app(
    config: Config,
    follower: Follower,
    *,
    ask_gateway: Callable[[], Awaitable[GatewayStatus | None]],
    adviser: Adviser,
    ask_pardon: Callable[[str], Awaitable[GatewayStatus | None]],
    ask_reload: Callable[[], Awaitable[Reloaded | None]],
    started_s: float,
    warnings: list[str],
) -> ASGIApp:
    app = FastAPI(
        title="Backstay admin",
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,  # these two pages would load scripts from the internet
        redoc_url=None,
        responses={
            401: _documented(ErrorReply, "The admin token is needed."),
            403: _documented(ErrorReply, "The Host or Origin is not allowed."),
        },
    )

    @app.get("/", response_class=PlainTextResponse)
    async def index() -> str:
        """The routes of this port."""
        return _INDEX

    @app.get("/healthz", responses={200: _documented(Health, "The control process is alive.")})
    async def healthz() -> Response:
        """Whether the control process is alive. The gateway has its own `/healthz`."""
        return _json(Health("ok"))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        tally, gateway = await asyncio.gather(follower.tally(), ask_gateway())
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(Scrape(tally, gateway, follower.damaged)), media_type=content_type)

    @app.get("/api/status", responses={200: _documented(StatusReport, "Ready or not.")})
    async def status() -> Response:
        """The gateway's state as of this request, and totals since `serve` started."""
        tally, gateway = await asyncio.gather(follower.tally(), ask_gateway())
        notes = [*(gateway.warnings if gateway else []), *warnings]
        if gateway and gateway.records_lost:
            notes.append(f"records lost: {gateway.records_lost}; totals and metrics lack them")
        if follower.damaged:
            notes.append(f"torn or corrupt parts of the journal skipped: {follower.damaged}")
        if tally is None:
            notes.append(follower.fault or "the journal is still being read")
        reason = why_not_ready(gateway)
        report = StatusReport(
            version=__version__,
            started_s=started_s,
            ready=not reason,
            reason=reason,
            gateway=gateway,
            totals=tally.totals() if tally else None,
            warnings=list(dict.fromkeys(notes)),
        )
        return _json(report)

    changed: dict[int | str, dict[str, Any]] = {
        200: _documented(GatewayStatus, "The gateway's state, with the change in force."),
        "4XX": _documented(ErrorReply, "Refused."),
        503: _documented(ErrorReply, "The gateway or the state folder failed."),
    }

    @app.post("/api/drain", responses=changed)
    async def drain(replica: str, move: bool = False, force: bool = False) -> Response:
        """Stop new requests to a replica. `move` takes its running ones elsewhere, and `force`
        allows it for a model's last replica."""
        return _outcome(await adviser.drain(replica, move=move, force=force))

    @app.post("/api/undrain", responses=changed)
    async def undrain(replica: str) -> Response:
        """Let a drained replica take requests again."""
        return _outcome(await adviser.undrain(replica))

    split = changed | {200: _documented(SplitStatus, "The model's split, as it now is.")}

    @app.post("/api/rollback", responses=split)
    async def rollback(model: str | None = None, to: str | None = None) -> Response:
        """Send all of a model's new requests to its earlier version, or to the version `to`."""
        return _outcome(await adviser.roll_back(model, to))

    @app.post("/api/rollback/undo", responses=split)
    async def undo_rollback(model: str | None = None) -> Response:
        """Split a model's requests by the config's weights again."""
        return _outcome(await adviser.undo_rollback(model))

    @app.post(
        "/api/quarantine/clear",
        responses=changed | {200: _documented(GatewayStatus, "It may be sent again.")},
    )
    async def clear_quarantine(fingerprint: str) -> Response:
        """Let a request that crashed engines be sent again."""
        gateway = await ask_gateway()
        if gateway and fingerprint not in {entry.fingerprint for entry in gateway.quarantined}:
            message = "no such fingerprint is in quarantine; `backstay quarantine` lists them"
            return _outcome(Refusal(404, "not_found", message))
        if gateway and (gateway := await ask_pardon(fingerprint)):
            return _json(gateway)
        return _outcome(Refusal(503, "unavailable", "the gateway process does not answer"))

    @app.post("/api/reload", responses=changed | {200: _documented(Reloaded, "It is in force.")})
    async def reload() -> Response:
        """Read the config file again and apply it. A bad one changes nothing."""
        if (reloaded := await ask_reload()) is None:
            message = "the reload's outcome is not known, as serve is stopping or slow; see its log"
            return _outcome(Refusal(503, "unavailable", message))
        if reloaded.problem:
            message = f"{reloaded.problem}\nThe old config is still in use."
            return _outcome(Refusal(422, "invalid_config", message))
        return _json(reloaded)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        faults = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return _error(Refusal(400, "invalid_request", f"{faults}. See /api/openapi.json."), None)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. GET / lists the routes."
        return _error(Refusal(error.status_code, "invalid_request", message), error.headers)

    # FastAPI describes only Pydantic models, so msgspec describes its own structs.
    _, schemas = msgspec.json.schema_components(
        [StatusReport, Reloaded, Health, ErrorReply], ref_template="#/components/schemas/{name}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refused = refusal(config, scope["method"], Headers(scope=scope))
        challenge = {"www-authenticate": "Bearer"} if refused and refused.status == 401 else None
        await (_error(refused, challenge) if refused else app)(scope, receive, send)

    return guarded


def _documented(struct: type[msgspec.Struct], description: str) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{struct.__name__}"}
    return {"description": description, "content": {JSONResponse.media_type: {"schema": schema}}}


def _json(value: msgspec.Struct, status: int = 200) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), status, headers, JSONResponse.media_type)


def _outcome(outcome: msgspec.Struct | Refusal) -> Response:
    return _error(outcome, None) if isinstance(outcome, Refusal) else _json(outcome)


def _error(refused: Refusal, headers: Mapping[str, str] | None) -> Response:
    detail = ErrorDetail(refused.message, "invalid_request_error", None, refused.code)
    response = _json(ErrorReply(detail), refused.status)
    response.headers.update(headers or {})
    return response
