"""The recorded drills, and the way in for a staging drill's faults."""

from collections.abc import Awaitable
from typing import Annotated, Protocol, cast

from fastapi import APIRouter, Query, Response

from backstay.console.control import Control
from backstay.console.guard import Refusal
from backstay.console.replies import ErrorReply, documented, json_reply, outcome_reply
from backstay.ledger import drills
from backstay.records.advice import Advice
from backstay.records.drill import LONGEST_INJECTION_S, DrillResult, InjectedFault, Injection
from backstay.records.status import GatewayStatus

_NOT_ALLOWED = Refusal(
    409, "drills_not_allowed", "this gateway allows no drills; a staging one sets drills.allow"
)
_NO_GATEWAY = Refusal(503, "unavailable", "the gateway process does not answer; try again")
_NOT_TAKEN = Refusal(409, "drill_running", "another drill is running, or a reload is; try later")


class _Link(Protocol):
    def __call__(self, *, advice: Advice) -> Awaitable[GatewayStatus | None]: ...


class DrillsFeature:
    def __init__(self, control: Control) -> None:
        self._control = control
        self.router = APIRouter()
        self.router.get(
            "/api/drills",
            responses={
                200: documented(list[DrillResult], "Newest first."),
                400: documented(ErrorReply, "A parameter cannot be used."),
                503: documented(ErrorReply, "The ledger cannot be read."),
            },
        )(self.drills)
        self.router.post(
            "/api/drills/inject",
            responses={
                200: documented(GatewayStatus, "The gateway's state, with the order in force."),
                "4XX": documented(ErrorReply, "Refused."),
                503: documented(ErrorReply, "The gateway does not answer."),
            },
        )(self.inject)

    async def drills(self, limit: Annotated[int, Query(ge=1, le=1000)] = 20) -> Response:
        """The results that `backstay drill` recorded in this state folder."""
        return json_reply(await self._control.read(lambda ledger: drills.recent(ledger, limit)))

    async def inject(
        self,
        mark: Annotated[str, Query(pattern="^[0-9a-f]{32}$")],
        lasts_s: Annotated[float, Query(ge=0, le=LONGEST_INJECTION_S)],
        fault: InjectedFault = "none",
        replicas: str = "",
    ) -> Response:
        """For `backstay drill --staging`. `replicas` has a name on each line, and 0 s ends it."""
        if not self._control.config.drills.allow:
            return outcome_reply(_NOT_ALLOWED)
        order = Injection(mark, lasts_s, fault, replicas.splitlines())
        ask = cast(_Link, self._control.ask_gateway)  # the same call carries advice
        if (gateway := await ask(advice=Advice(injection=order))) is None:
            return outcome_reply(_NO_GATEWAY)
        is_taken = gateway.drill.id == order.id if gateway.drill else not lasts_s
        return outcome_reply(gateway if is_taken else _NOT_TAKEN)

    async def run(self) -> None:
        """`backstay drill` writes the ledger itself, so nothing runs in the background."""
