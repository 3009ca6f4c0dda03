"""An operator's drains: checked, stored, and then handed to the gateway until it has them."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from backstay.console.guard import Refusal
from backstay.records.advice import Advice, Drain
from backstay.records.problem import Problem
from backstay.records.status import GatewayStatus, ReplicaStatus
from backstay.storage.state import StateFolder

MAX_DRAINS = 4096
RESEND_S = 0.5
_MOST_NAMED = 10

_NO_GATEWAY = Refusal(
    503, "unavailable", "the gateway process does not answer, so nothing changed; try again"
)
_UNCONFIRMED = Refusal(
    503,
    "unavailable",
    "the change is stored, but the gateway has not confirmed it; see `backstay status`",
)


class Adviser:
    def __init__(
        self, state: StateFolder, call: Callable[[Advice], Awaitable[GatewayStatus | None]]
    ) -> None:
        """`call` hands the gateway advice, and gives its status after that."""
        self._state = state
        self._call = call
        self._advice = state.advice()
        self._changing = asyncio.Lock()
        self._unsent = asyncio.Event()
        if self._advice.number:  # the last control process may have died before it sent this
            self._unsent.set()

    async def run(self) -> None:
        while True:
            await self._unsent.wait()
            self._unsent.clear()
            if await self._send() is None:
                await asyncio.sleep(RESEND_S)

    async def drain(self, name: str, *, move: bool, force: bool) -> GatewayStatus | Refusal:
        async with self._changing:
            if (gateway := await self._call(self._advice)) is None:
                return _NO_GATEWAY
            replica = next((r for r in gateway.replicas if r.name == name), None)
            if replica is None:
                return _no_such_replica(name, gateway)
            if not force and (what := served_only_by(replica, gateway)):
                message = f"{name!r} is the last replica that serves {what}"
                mend = "bring up another, or drain it anyway with --force"
                return Refusal(409, "last_replica", f"{message}; {mend}")
            drains = self._advice.drains
            if name not in drains and len(drains) >= MAX_DRAINS:
                message = f"{MAX_DRAINS} replicas are drained; undrain those that are gone"
                return Refusal(409, "too_many_drains", message)
            since_s = drains[name].since_s if name in drains else time.time()
            return await self._change(drains | {name: Drain(since_s, move)}, gateway)

    async def undrain(self, name: str) -> GatewayStatus | Refusal:
        async with self._changing:
            if (gateway := await self._call(self._advice)) is None:
                return _NO_GATEWAY
            drains = dict(self._advice.drains)
            if drains.pop(name, None) is None and all(r.name != name for r in gateway.replicas):
                return _no_such_replica(name, gateway)
            return await self._change(drains, gateway)

    async def _change(
        self, drains: dict[str, Drain], gateway: GatewayStatus
    ) -> GatewayStatus | Refusal:
        advice = Advice(max(self._advice.number, gateway.advice_number) + 1, drains)
        try:
            # Stored first: a gateway that starts from now on reads it before it takes a request.
            await asyncio.to_thread(self._state.store_advice, advice)
        except Problem as problem:
            return Refusal(503, "unavailable", str(problem))
        self._advice = advice
        return await self._send() or _UNCONFIRMED

    async def _send(self) -> GatewayStatus | None:
        gateway = await self._call(self._advice)
        if gateway is None:
            self._unsent.set()
        return gateway


def served_only_by(replica: ReplicaStatus, gateway: GatewayStatus) -> str:
    """A model, or a lane of one, that would be left with no replica. Empty if there is none."""
    if replica.state in ("down", "loading") or replica.exclusions:
        return ""
    others = [
        other
        for other in gateway.replicas
        if other is not replica
        and other.state == "ready"
        and other.breaker == "closed"
        and not other.exclusions
    ]
    if not others and not replica.models:  # it has not been polled yet
        return "anything"
    for model in replica.models:
        pools = {o.pool for o in others if any(m.name == model.name for m in o.models)}
        if not pools:
            return repr(model.name)
        for lane in gateway.lanes:
            if replica.pool in lane.pools and pools.isdisjoint(lane.pools):
                return f"{model.name!r} in the lane {lane.name!r}"
    return ""


def _no_such_replica(name: str, gateway: GatewayStatus) -> Refusal:
    names = ", ".join(replica.name for replica in gateway.replicas[:_MOST_NAMED])
    more = " and others that `backstay status` lists" if gateway.replicas[_MOST_NAMED:] else ""
    return Refusal(404, "not_found", f"no replica is named {name[:200]!r}; there are {names}{more}")
