"""Takes each request through the engine's front door: faults, the key, then its route."""

import time
from collections.abc import Callable
from functools import partial
from hmac import compare_digest
from typing import Any

from backstay.records.problem import Problem
from backstay.sim.answer import Answer
from backstay.sim.apis import chat, completions, messages, pooling, responses
from backstay.sim.apis.shape import Shape, error_reply
from backstay.sim.bodies import parse
from backstay.sim.connection import Connection, Reply, Request, json_reply
from backstay.sim.dialects import llamacpp, sglang, vllm
from backstay.sim.dialects.dialect import Dialect
from backstay.sim.engine import Engine
from backstay.sim.faults import Fault, parse_fault
from backstay.sim.refusal import Refusal
from backstay.sim.settings import SimSettings
from backstay.sim.tokenizer import utf8

_DIALECTS = {d.name: d for d in (vllm.DIALECT, sglang.DIALECT, llamacpp.DIALECT)}
_INFERENCE: dict[str, Callable[[Engine, Dialect, bytes], Shape]] = {
    "/v1/chat/completions": chat.accept,
    "/v1/completions": completions.accept,
    "/v1/responses": responses.accept,
    "/v1/messages": messages.accept,
    "/v1/embeddings": pooling.accept_embeddings,
    "/v1/rerank": pooling.accept_rerank,
}


class Router:
    def __init__(self, settings: SimSettings, on_crash: Callable[[], None]) -> None:
        self.engine = Engine(settings)
        self.dialect = _DIALECTS[settings.engine]
        self.last_request: Request | None = None
        self._on_crash = on_crash
        self._answers: dict[Connection, Answer] = {}
        self._unheard: dict[Connection, Request] = {}
        self._loaded_at = 0.0

    def begin_loading(self) -> None:
        self._loaded_at = time.monotonic() + self.engine.settings.load_s

    def set_fault(self, fault: Fault) -> None:
        self.engine.set_fault(fault)
        # What arrived during a hang is served when it ends, as by a process that is continued.
        while self._unheard and fault.name != "hang":
            connection = next(iter(self._unheard))
            self._serve(connection, self._unheard.pop(connection))

    def on_request(self, connection: Connection, request: Request) -> None:
        if request.path.startswith("/sim/"):
            connection.reply(self._control(connection, request))
            return
        if request.method == "POST" and request.path in _INFERENCE:
            self.engine.requests += 1
            self.last_request = request
        if self.engine.fault.name == "hang":
            self._unheard[connection] = request
        else:
            self._serve(connection, request)

    def on_lost(self, connection: Connection) -> None:
        self._unheard.pop(connection, None)
        if answer := self._answers.get(connection):
            answer.cancel()

    def stop(self, *, tell_callers: bool) -> None:
        self._unheard.clear()
        for answer in reversed(list(self._answers.values())):
            if tell_callers:
                answer.abort()
            else:
                answer.release()

    def _serve(self, connection: Connection, request: Request) -> None:
        engine, dialect = self.engine, self.dialect
        if engine.fault.name == "loading" or time.monotonic() < self._loaded_at:
            if dialect.loading is None:
                connection.reset()
            else:
                connection.reply(dialect.loading(request))
        elif not self._is_allowed(request):
            connection.reply(dialect.unauthorized)
        else:
            try:
                if request.method == "POST" and request.path in _INFERENCE:
                    self._infer(connection, request)
                else:
                    connection.reply(self._look_up(request))
            except Refusal as refusal:
                connection.reply(error_reply(dialect, request.path, refusal))

    def _is_allowed(self, request: Request) -> bool:
        key = self.engine.settings.api_key
        if not key or not self.dialect.guards(request.path):
            return True
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not given and self.dialect.name == "llamacpp":
            given = request.headers.get("x-api-key", "")
        return compare_digest(given.encode("latin-1"), utf8(key))

    def _infer(self, connection: Connection, request: Request) -> None:
        fault = self.engine.fault
        if fault.name == "crash" and utf8(fault.match) in request.body:
            self._on_crash()
            return
        if fault.strikes("error"):
            raise Refusal(fault.status, "The engine failed.")
        shape = _INFERENCE[request.path](self.engine, self.dialect, request.body)
        forget = partial(self._answers.pop, connection)
        answer = Answer(self.engine, connection, request.path, shape, forget)
        self._answers[connection] = answer
        answer.start()

    def _look_up(self, request: Request) -> Reply:
        if (request.method, request.path) == ("POST", "/v1/messages/count_tokens"):
            return messages.count_tokens(self.engine, self.dialect, request.body)
        route = self.dialect.routes.get(f"{request.method} {request.path}")
        return route(self.engine, request) if route else self.dialect.not_found

    def _control(self, connection: Connection, request: Request) -> Reply:
        if not (self.engine.settings.remote_control or connection.is_loopback):
            return json_reply({"error": "/sim/ is for loopback only: see --remote-control"}, 403)
        # A browser sends Origin, and a web page must not be able to break a local engine.
        if "origin" in request.headers:
            return json_reply({"error": "/sim/ is not for browsers: use curl"}, 403)
        if (request.method, request.path) == ("GET", "/sim/stats"):
            return json_reply(self.engine.stats())
        if (request.method, request.path) != ("POST", "/sim/fault"):
            return json_reply({"error": "the routes are GET /sim/stats and POST /sim/fault"}, 404)
        try:
            options = parse(request.body, dict[str, Any])
            fault = parse_fault(options.pop("fault", None), options)
        except (Refusal, Problem) as error:
            return json_reply({"error": str(error)}, 400)
        self.set_fault(fault)
        return json_reply({"fault": fault.name})
