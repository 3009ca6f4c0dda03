"""The admin port's feedback: takes reports from the gateway, expires them, and shows them."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct
from sqlalchemy import Connection

from backstay.backends.database import Unusable
from backstay.backends.erasure import empty_log
from backstay.console.control import Control
from backstay.console.guard import Refusal
from backstay.console.release_gate import GateReport, choose_replicas, run_cases
from backstay.console.replies import ErrorReply, documented, json_reply, outcome_reply
from backstay.ledger import case_format, cases, coverage, feedback, requests
from backstay.ledger.case_format import Case, CaseFile, Draft
from backstay.ledger.feedback_summary import Summary, summarise
from backstay.ledger.totals import Scope
from backstay.records.feedback import ADMIN_ROUTE, Category, Report, State
from backstay.records.problem import Problem
from backstay.records.request import RequestRecord

JOURNAL_WAIT_S = 4.0  # less than the gateway waits
SWEEP_S = 60.0
_LOOK_EVERY_S = 0.1

Pseudonym = Annotated[str, Query(pattern="^[0-9a-f]{0,16}$")]


class Changed(Struct):
    count: int


def _replies(reply: object, description: str, status: int = 200) -> dict[str, Any]:
    refused = documented(ErrorReply, "Refused.")
    responses = {status: documented(reply, description), "4XX": refused, 503: refused}
    return {"status_code": status, "responses": responses}


def _body(kind: object) -> dict[str, Any]:
    return {"requestBody": documented(kind, "JSON.") | {"required": True}}


class FeedbackFeature:
    def __init__(self, control: Control, clock: Callable[[], float] = time.time) -> None:
        self._control = control
        self._clock = clock
        self._looking: asyncio.Task[float] | None = None
        self._gating = asyncio.Lock()
        self._log_holds_erased = False
        router = self.router = APIRouter()
        changed, base = _replies(Changed, "How many changed."), "/api/feedback"
        router.get(f"{base}/summary", **_replies(Summary, "The shares."))(self.summary)
        router.get(ADMIN_ROUTE, **_replies(list[Report], "The newest first."))(self.reports)
        router.post(ADMIN_ROUTE, **_replies(Changed, "It is kept.", 202))(self.take)
        router.post(f"{base}/reject", **changed)(self.reject)
        router.post(f"{base}/forget", **changed)(self.forget)
        router.get(f"{base}/cases", **_replies(CaseFile, "Every case."))(self.export_cases)
        written = _replies(Case, "The case.")
        router.post(f"{base}/cases", openapi_extra=_body(Draft), **written)(self.write_case)
        router.delete(f"{base}/cases", **changed)(self.remove_case)
        router.post(f"{base}/import", openapi_extra=_body(CaseFile), **changed)(self.import_cases)
        router.post(f"{base}/run", **_replies(GateReport, "Passed or not."))(self.run_gate)

    async def run(self) -> None:
        while True:
            await self.sweep()
            await asyncio.sleep(SWEEP_S)

    async def sweep(self) -> None:
        control, now, most = self._control, self._clock(), self._most
        try:
            if await control.write(lambda c: feedback.expire(c, now)) or self._log_holds_erased:
                await self._empty_log()
            full = await control.read(lambda c: feedback.full_tenants(c, most, now))
            warning = full and (
                f"new reports from {', '.join(full[:5])} are refused, as {most:,} are waiting; "
                "see `backstay feedback`, or raise feedback.max_per_tenant"
            )
        except Problem:
            warning = "expired reports cannot be erased while the ledger cannot be written"
        except Exception as error:  # it must not end the control process
            warning = f"expired reports could not be erased: {type(error).__name__}"
        control.warn("feedback", warning or "")

    async def summary(
        self, tenant: str | None = None, model: str | None = None, version: str | None = None
    ) -> Response:
        """Reports on the last 7 days' requests, as shares of reports and of requests."""
        await self._control.catch_up()
        scope, now = Scope(tenant, model, version), self._clock()
        return json_reply(await self._control.read(lambda c: summarise(c, scope, now)))

    async def reports(
        self,
        tenant: str | None = None,
        model: str | None = None,
        version: str | None = None,
        state: State | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    ) -> Response:
        """The reports in quarantine."""
        scope, now = Scope(tenant, model, version), self._clock()
        found = await self._control.read(lambda c: feedback.read(c, scope, now, state))
        return json_reply(found[:limit])

    async def take(
        self, tenant: str, request_id: str, category: Category, user: Pseudonym = ""
    ) -> Response:
        """Put a tenant's report in quarantine. The gateway calls this."""
        if (request := await self._own_request(tenant, request_id)) is None:
            return outcome_reply(Refusal(404, "not_found", "this tenant has no such request"))
        most, now = self._most, self._clock()
        outcome = await self._control.write(
            lambda c: feedback.submit(c, request, category, sender=user, most=most, now=now)
        )
        if outcome == "full":
            return outcome_reply(Refusal(429, "queue_full", f"{most:,} of its reports are waiting"))
        return json_reply(Changed(int(outcome == "taken")), 202)

    async def reject(self, request_id: str) -> Response:
        """Reject a report. It then counts in no share."""

        def change(connection: Connection) -> Changed:
            feedback.settle(connection, [request_id], "rejected", self._clock())
            return Changed(1)

        return outcome_reply(await self._change(change))

    async def forget(self, tenant: str, user: str) -> Response:
        """Erase a user's reports. `user` is the name that callers send, or its pseudonym."""
        secret = self._control.secret
        count = await self._control.write(lambda c: feedback.forget(c, secret, tenant, user))
        if not await self._empty_log():
            raise Unusable("they are deleted, but a reader holds the ledger's old pages; ask again")
        return json_reply(Changed(count))

    async def export_cases(self) -> Response:
        """Every regression case, as a file that can be imported."""
        return json_reply(CaseFile(case_format.FORMAT, await self._control.read(cases.read)))

    async def write_case(self, request_id: str, request: Request) -> Response:
        """Write a regression case from a report."""
        body, now = await _read(request, case_format.MAX_CASE_BYTES), self._clock()
        draft = case_format.decode(body, Draft, "the body")
        written = await self._change(lambda c: cases.write_from(c, request_id, draft, now))
        return outcome_reply(written)

    async def remove_case(self, name: str) -> Response:
        """Remove a regression case."""
        removed = await self._change(lambda c: Changed(cases.remove(c, [name])))
        await self._empty_log()
        return outcome_reply(removed)

    async def import_cases(self, request: Request, replace: bool = False) -> Response:
        """Add a file's cases, all or none. `replace` lets one take the place of its namesake."""
        body = await _read(request, case_format.MAX_FILE_BYTES)
        new = await asyncio.to_thread(case_format.loads, body, "the body")
        count = await self._control.write(lambda c: cases.add(c, new, replace=replace))
        return json_reply(Changed(count))

    async def run_gate(
        self,
        replica: str | None = None,
        version: str | None = None,
        model: str | None = None,
        served_as: str | None = None,
    ) -> Response:
        """Run the cases on a replica of the config, or on those of a version. See its `ok`."""
        if (replica is None) == (version is None):
            raise Problem("give either replica or version")
        chosen = choose_replicas(
            self._control.config, [] if replica is None else [replica], version
        )
        if self._gating.locked():
            return outcome_reply(Refusal(409, "busy", "cases are running; ask when they are done"))
        async with self._gating:
            stored = await self._control.read(cases.read)
            ran = await run_cases(stored, chosen, version=version, model=model, served_as=served_as)
        return json_reply(ran)

    @property
    def _most(self) -> int:
        return self._control.config.feedback.max_per_tenant

    async def _change(self, change: Callable[[Connection], object]) -> object:
        try:
            return await self._control.write(change)
        except feedback.NotThere as problem:
            return Refusal(404, "not_found", str(problem))

    async def _empty_log(self) -> bool:
        self._log_holds_erased = True  # the next sweep tries again
        self._log_holds_erased = not await self._control.read(empty_log)
        return not self._log_holds_erased

    async def _own_request(self, tenant: str, request_id: str) -> RequestRecord | None:
        """Another tenant's takes as long to refuse as an unknown one. Raises Unusable."""
        find = functools.partial(requests.find, request_id=request_id)
        asked_s, deadline_s = self._clock(), time.monotonic() + JOURNAL_WAIT_S
        looks_past = 0
        while (found := await self._control.read(find)) is None or found.tenant != tenant:
            # Two looks, since one flush of the journal may be written in several parts.
            if looks_past == 2:
                return None
            if time.monotonic() > deadline_s:
                raise Unusable("the ledger is behind the gateway; see `backstay status`")
            if self._looking is None or self._looking.done():
                self._looking = asyncio.create_task(self._look())
            looks_past += await asyncio.shield(self._looking) > asked_s
        return found

    async def _look(self) -> float:
        """Until when the ledger has heard the gateway. All who wait share one look."""
        await asyncio.sleep(_LOOK_EVERY_S)
        await self._control.catch_up()
        known = await self._control.read(coverage.known)
        return known[1] if known else 0.0


async def _read(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > most_bytes:
            raise Problem(f"the body is over {most_bytes:,} bytes; send less")
    return bytes(body)
