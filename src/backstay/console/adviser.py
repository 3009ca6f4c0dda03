"""An operator's drains and rollbacks: checked, stored, and sent until the gateway has them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from backstay.console.guard import Refusal
from backstay.records.advice import Advice, Drain, Rollback
from backstay.records.problem import Problem
from backstay.records.status import GatewayStatus, ReplicaStatus, SplitStatus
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
            drains = drains | {name: Drain(since_s, move)}
            return await self._change(replace(self._advice, drains=drains), gateway)

    async def undrain(self, name: str) -> GatewayStatus | Refusal:
        async with self._changing:
            if (gateway := await self._call(self._advice)) is None:
                return _NO_GATEWAY
            drains = dict(self._advice.drains)
            if drains.pop(name, None) is None and all(r.name != name for r in gateway.replicas):
                return _no_such_replica(name, gateway)
            return await self._change(replace(self._advice, drains=drains), gateway)

    async def roll_back(self, model: str | None, version: str | None) -> SplitStatus | Refusal:
        async with self._changing:
            if (gateway := await self._call(self._advice)) is None:
                return _NO_GATEWAY
            rollbacks = self._advice.rollbacks
            name = _name_model(model, [split.model for split in gateway.splits], gateway)
            if isinstance(name, Refusal):
                return name
            if version is None:
                split = _split_of(name, gateway)
                version = split.rolled_back_to or split.earlier  # so that asking twice is safe
            if version is None:
                mend = "list its `versions` in the config, oldest first, or name one with --to"
                return Refusal(409, "no_earlier", f"{name!r} has no earlier version; {mend}")
            if refusal := _refuse_version(name, version, gateway):
                return refusal
            if name not in rollbacks or rollbacks[name].version != version:
                rollbacks = rollbacks | {name: Rollback(version, time.time())}
            return await self._change_rollbacks(rollbacks, name, gateway)

    async def undo_rollback(self, model: str | None) -> SplitStatus | Refusal:
        async with self._changing:
            if (gateway := await self._call(self._advice)) is None:
                return _NO_GATEWAY
            rollbacks = dict(self._advice.rollbacks)
            name = _name_model(model, rollbacks or [s.model for s in gateway.splits], gateway)
            if isinstance(name, Refusal):
                return name
            rollbacks.pop(name, None)
            return await self._change_rollbacks(rollbacks, name, gateway)

    async def _change_rollbacks(
        self, rollbacks: dict[str, Rollback], model: str, gateway: GatewayStatus
    ) -> SplitStatus | Refusal:
        after = await self._change(replace(self._advice, rollbacks=rollbacks), gateway)
        return after if isinstance(after, Refusal) else _split_of(model, after)

    async def _change(self, advice: Advice, gateway: GatewayStatus) -> GatewayStatus | Refusal:
        advice = replace(advice, number=max(advice.number, gateway.advice_number) + 1)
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


def _split_of(model: str, gateway: GatewayStatus) -> SplitStatus:
    return next((s for s in gateway.splits if s.model == model), SplitStatus(model, [], None))


def _name_model(
    model: str | None, likely: Collection[str], gateway: GatewayStatus
) -> str | Refusal:
    served = [own.name for replica in gateway.replicas for own in replica.models]
    known = list(dict.fromkeys([*likely, *(split.model for split in gateway.splits), *served]))
    if model is None and len(likely or known) == 1:
        return known[0]
    if model is not None and model in known:
        return model
    names = ", ".join(known[:_MOST_NAMED]) or "none yet"
    if model is None:
        return Refusal(400, "invalid_request", f"name the model; there are {names}")
    return Refusal(404, "not_found", f"no model is named {model[:200]!r}; there are {names}")


def _refuse_version(model: str, version: str, gateway: GatewayStatus) -> Refusal | None:
    # One that has been down since the start has not said what it serves.
    holders = [
        r for r in gateway.replicas if any(m.name == model for m in r.models) or not r.models
    ]
    known = {replica.version for replica in holders}
    known |= {own.name for own in _split_of(model, gateway).versions if own.replicas}
    if version in known:
        return None
    names = ", ".join(sorted(filter(None, known))[:_MOST_NAMED]) or "none"
    message = f"no replica of {model!r} has the version {version[:200]!r} (they have {names})"
    return Refusal(409, "no_such_version", f"{message}; add one to the config, and reload")


def _no_such_replica(name: str, gateway: GatewayStatus) -> Refusal:
    names = ", ".join(replica.name for replica in gateway.replicas[:_MOST_NAMED])
    more = " and others that `backstay status` lists" if gateway.replicas[_MOST_NAMED:] else ""
    return Refusal(404, "not_found", f"no replica is named {name[:200]!r}; there are {names}{more}")
