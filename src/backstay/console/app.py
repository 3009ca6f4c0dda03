"""The admin port's routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client.exposition import choose_encoder
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from backstay import __version__
from backstay.backends.database import Unusable
from backstay.config.schema import Config
from backstay.console.adviser import Adviser
from backstay.console.control import Control
from backstay.console.follower import Follower
from backstay.console.guard import Refusal, is_public, refusal
from backstay.console.metrics import Scrape, collected
from backstay.console.queues import Queues
from backstay.console.replies import (
    DOCUMENTED,
    REFERENCE,
    ErrorReply,
    documented,
    error_reply,
    json_reply,
    outcome_reply,
)
from backstay.console.report import StatusReport, why_not_ready
from backstay.records.problem import Problem
from backstay.records.reload import Reloaded
from backstay.records.status import GatewayStatus, SplitStatus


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
    routers: Sequence[APIRouter] = (),
    control: Control | None = None,
    queues: Queues | None = None,
) -> ASGIApp:
    recent = queues or Queues()
    app = FastAPI(
        title="Backstay admin",
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,  # these two pages would load scripts from the internet
        redoc_url=None,
        responses={
            401: documented(ErrorReply, "The admin token is needed."),
            403: documented(ErrorReply, "The Host, Origin or token may not do this."),
        },
    )

    @app.get("/api/", response_class=PlainTextResponse)
    async def index() -> str:
        """The routes of this port."""
        lines = [
            f"{method.upper():<6} {path:<32} {' '.join(about.get('description', '').split())}"
            for path, methods in app.openapi()["paths"].items()
            for method, about in methods.items()
        ]
        lines.append(f"GET    {app.openapi_url:<32} These routes and their schemas.")
        return f"Backstay {__version__}, admin port\n\n" + "\n".join(lines) + "\n"

    @app.get("/healthz", responses={200: documented(Health, "The control process is alive.")})
    async def healthz() -> Response:
        """Whether the control process is alive. The gateway has its own `/healthz`."""
        return json_reply(Health("ok"))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        tally, gateway, more = await asyncio.gather(
            follower.tally(), ask_gateway(), collected(control.collectors if control else ())
        )
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        scrape = Scrape(tally, gateway, follower.damaged, more, config.telemetry.target_utilization)
        return Response(encode(scrape), media_type=content_type)

    @app.get("/api/status", responses={200: documented(StatusReport, "Ready or not.")})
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
        if control:
            notes += control.warnings.values()
        reason = why_not_ready(gateway)
        report = StatusReport(
            version=__version__,
            started_s=started_s,
            ready=not reason,
            reason=reason,
            gateway=gateway,
            totals=tally.totals() if tally else None,
            warnings=list(dict.fromkeys(notes)),
            bottlenecks=recent.bottlenecks(gateway, time.monotonic()) if gateway else [],
        )
        return json_reply(report)

    changed: dict[int | str, dict[str, Any]] = {
        200: documented(GatewayStatus, "The gateway's state, with the change in force."),
        "4XX": documented(ErrorReply, "Refused."),
        503: documented(ErrorReply, "The gateway or the state folder failed."),
    }

    @app.post("/api/drain", responses=changed)
    async def drain(replica: str, move: bool = False, force: bool = False) -> Response:
        """Stop new requests to a replica. `move` takes its running ones elsewhere, and `force`
        allows it for a model's last replica."""
        return outcome_reply(await adviser.drain(replica, move=move, force=force))

    @app.post("/api/undrain", responses=changed)
    async def undrain(replica: str) -> Response:
        """Let a drained replica take requests again."""
        return outcome_reply(await adviser.undrain(replica))

    split = changed | {200: documented(SplitStatus, "The model's split, as it now is.")}

    @app.post("/api/rollback", responses=split)
    async def rollback(model: str | None = None, to: str | None = None) -> Response:
        """Send all of a model's new requests to its earlier version, or to the version `to`."""
        return outcome_reply(await adviser.roll_back(model, to))

    @app.post("/api/rollback/undo", responses=split)
    async def undo_rollback(model: str | None = None) -> Response:
        """Split a model's requests by the config's weights again."""
        return outcome_reply(await adviser.undo_rollback(model))

    @app.post(
        "/api/quarantine/clear",
        responses=changed | {200: documented(GatewayStatus, "It may be sent again.")},
    )
    async def clear_quarantine(fingerprint: str) -> Response:
        """Let a request that crashed engines be sent again."""
        gateway = await ask_gateway()
        if gateway and fingerprint not in {entry.fingerprint for entry in gateway.quarantined}:
            message = "no such fingerprint is in quarantine; `backstay quarantine` lists them"
            return outcome_reply(Refusal(404, "not_found", message))
        if gateway and (gateway := await ask_pardon(fingerprint)):
            return json_reply(gateway)
        return outcome_reply(Refusal(503, "unavailable", "the gateway process does not answer"))

    @app.post("/api/reload", responses=changed | {200: documented(Reloaded, "It is in force.")})
    async def reload() -> Response:
        """Read the config file again and apply it. A bad one changes nothing."""
        if (reloaded := await ask_reload()) is None:
            message = "the reload's outcome is not known, as serve is stopping or slow; see its log"
            return outcome_reply(Refusal(503, "unavailable", message))
        if reloaded.problem:
            message = f"{reloaded.problem}\nThe old config is still in use."
            return outcome_reply(Refusal(422, "invalid_config", message))
        return json_reply(reloaded)

    for router in routers:
        app.include_router(router)

    @app.exception_handler(Problem)
    async def bad_input(request: Request, problem: Problem) -> Response:
        if isinstance(problem, Unusable):
            return error_reply(Refusal(503, "unavailable", str(problem)), None)
        return error_reply(Refusal(400, "invalid_request", str(problem)), None)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        faults = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return error_reply(
            Refusal(400, "invalid_request", f"{faults}. See /api/openapi.json."), None
        )

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. GET /api/ lists the routes."
        return error_reply(Refusal(error.status_code, "invalid_request", message), error.headers)

    # FastAPI describes only Pydantic models, so msgspec describes its own structs.
    _, schemas = msgspec.json.schema_components(DOCUMENTED, ref_template=REFERENCE)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        method, headers = scope["method"], Headers(scope=scope)
        refused = None if is_public(method, scope["path"]) else refusal(config, method, headers)
        challenge = {"www-authenticate": "Bearer"} if refused and refused.status == 401 else None
        await (error_reply(refused, challenge) if refused else app)(scope, receive, send)

    return guarded
