"""The gateway's routes. A call is identified here from its head, before its body is read."""

import time
from time import monotonic
from urllib.parse import unquote

from backstay.config.schema import Config
from backstay.gateway import feedback, settlement
from backstay.gateway.browsers import Browsers
from backstay.gateway.call import Call
from backstay.gateway.caller import Caller
from backstay.gateway.reply import Reply
from backstay.gateway.request import Request
from backstay.gateway.traffic import Traffic, model_not_found
from backstay.gateway.tries import Tries
from backstay.policy.ticket import Ticket
from backstay.records.request import new_request_id
from backstay.wire import apis, http
from backstay.wire.lenient import dumps
from backstay.wire.refusal import Refusal, quoted

_MODELS = b"/v1/models"
_PROBES = (b"/healthz", b"/readyz")


class Routes:
    def __init__(self, config: Config, traffic: Traffic) -> None:
        self._traffic = traffic
        self._browsers = Browsers(config)
        self._feedback = feedback.FeedbackRoute(config, traffic)
        self._created = int(time.time())

    def screen(self, call: Call) -> None:
        path = call.path = call.path.partition(b"?")[0]
        api = call.api = apis.BY_PATH.get(path)
        self._browsers.screen(call)
        if api is None or call.method != b"POST":
            self._check_route(call)
            if call.method == b"OPTIONS" or path in _PROBES:
                return
        call.tenant = self._traffic.identity.tenant(call)
        call.claims = self._traffic.identity.claims(call)
        if call.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal("unsupported_encoding", "Send the body uncompressed.")

    @staticmethod
    def _check_route(call: Call) -> None:
        path = call.path
        is_posted = call.api is not None or path == feedback.PATH
        if not (is_posted or path in _PROBES or (path + b"/").startswith(_MODELS + b"/")):
            served = ", ".join(route.decode() for route in (*apis.BY_PATH, _MODELS, feedback.PATH))
            message = f"There is no route {quoted(path.decode('latin-1'))}. Use one of {served}."
            raise Refusal("not_found", message)
        allowed = (b"POST",) if is_posted else (b"GET", b"HEAD")
        if call.method not in (*allowed, b"OPTIONS"):
            call.reply_headers += b"allow: %b\r\n" % b", ".join(allowed)
            raise Refusal("method_not_allowed", f"Use {allowed[0].decode()} for this route.")

    def serve(self, caller: Caller, call: Call) -> None:
        if call.refusal is not None:
            self._refuse(caller, call, call.refusal)
        elif call.method == b"OPTIONS":
            caller.reply(200, self._browsers.preflight_headers(call), b"")
        elif call.api is not None and (tenant := call.tenant) is not None:
            ticket = Ticket((tenant.name, call.claims.user), tenant.priority, call.claims.session)
            reply, tries = Reply(caller, call.api, ticket.observed), Tries(ticket)
            Request(self._traffic, reply, call, call.api, tenant, ticket, tries).start()
        elif call.path == feedback.PATH:
            self._feedback.take(caller, call)
        elif call.path == b"/healthz":
            caller.reply(200, http.JSON, b'{"status":"alive"}')
        elif call.path == b"/readyz" and self._traffic.can_serve(monotonic()):
            caller.reply(200, http.JSON, b'{"status":"ready"}')
        elif call.path == b"/readyz":
            cause = "The gateway is stopping" if self._traffic.stopping else "No replica is ready"
            refusal = Refusal("unavailable", f"{cause}. See `backstay status`.", retry_after_s=1)
            self._refuse(caller, call, refusal)
        else:
            self._list_models(caller, call)

    def _list_models(self, caller: Caller, call: Call) -> None:
        tenant, models = call.tenant, self._traffic.scheduler.catalog.models
        assert tenant is not None
        listed = {
            name: {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "backstay",
                "root": model.name,
                "parent": model.parent,
                "max_model_len": model.context_tokens,
            }
            for name, model in sorted(models.items(), key=lambda item: item[0] != item[1].name)
            if not tenant.models_limit.refuses(not tenant.lists(name, model.name), [])
        }
        name = unquote(call.path[len(_MODELS) + 1 :].decode("latin-1"))
        if name and name not in listed:
            self._refuse(caller, call, model_not_found(name))
            return
        found = listed[name] if name else {"object": "list", "data": list(listed.values())}
        call.reply_headers += http.header("x-request-id", new_request_id())
        caller.reply(200, http.JSON, dumps(found))

    def _refuse(self, caller: Caller, call: Call, refusal: Refusal) -> None:
        request_id, api = new_request_id(), call.api
        if api is not None and not api.counts_only and call.method == b"POST":
            self._traffic.record(settlement.refused(self._traffic, request_id, call, api, refusal))
        call.reply_headers += http.header("x-request-id", request_id)
        body = api.error_body(refusal) if api else apis.openai_error_body(refusal)
        caller.reply(refusal.status, http.refusal_headers(refusal), body)
