"""All the requests in flight, and the parts that they share."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from time import monotonic
from typing import TYPE_CHECKING

from backstay.config.schema import Config
from backstay.gateway.bugs import log_bug
from backstay.gateway.ejections import Ejections
from backstay.gateway.fleet import Fleet, Link
from backstay.gateway.hedges import Hedges
from backstay.gateway.identity import Identity
from backstay.gateway.outbound import Outbound
from backstay.gateway.promises import Promises
from backstay.gateway.sizer import Sizer
from backstay.gateway.stalls import Stalls
from backstay.policy.breaker import EVERYBODY
from backstay.policy.catalog import Model
from backstay.policy.limit import Limit
from backstay.policy.poison import Quarantine
from backstay.policy.replica import Replica
from backstay.policy.retry import RetryPolicy
from backstay.policy.routing import YIELDING
from backstay.policy.scheduler import Scheduler
from backstay.policy.sizing import Size, SizeRules
from backstay.policy.tenant import Tenant
from backstay.records.pseudonym import pseudonym
from backstay.records.request import RequestRecord
from backstay.records.verdict import Verdict
from backstay.wire.apis import Api
from backstay.wire.body import Body
from backstay.wire.lenient import dumps
from backstay.wire.refusal import Refusal, invalid, quoted

if TYPE_CHECKING:
    from backstay.gateway.request import Request

_MOST_PSEUDONYMS = 4096


class Traffic:
    def __init__(
        self, config: Config, secret: bytes, record: Callable[[RequestRecord], None], sweep_s: float
    ) -> None:
        limits, now = config.limits, monotonic()
        self.config = config
        self.record = record
        self.identity = Identity(config, now)
        self.scheduler = Scheduler(config)
        self.sizes = SizeRules(limits, self.scheduler.lanes)
        self.fleet = Fleet(config, self.scheduler, self._polled)
        self.sizer = Sizer(config, self.sizes, self.fleet)
        self.retries = RetryPolicy(config.retry, now)
        self.quarantine = Quarantine()
        self.stalls = Stalls(self)
        self.ejections = Ejections(self)
        self.hedges = Hedges(self)
        self.pseudonym = lru_cache(_MOST_PSEUDONYMS)(partial(pseudonym, secret))
        self.outbound = Outbound(secret)
        self.timeout = Limit("request_timeout", limits.request_timeout, limits.observe)
        self.horizon_s = 2 * sweep_s  # a deadline this near gets a timer of its own
        self.live: set[Request] = set()
        self.requests = 0  # ever queued, which fund retries and hedges
        self.stopping = False
        self.warnings: dict[str, str] = {}  # for the status
        self.promises = Promises(self, record)
        self.promises.reconfigure(now)

    def dispatch(self) -> None:
        now = monotonic()
        for ticket in self.scheduler.dispatch(now):
            request = ticket.owner
            try:
                request.attempt(now)
            except Exception as error:  # the tickets after it hold room too
                log_bug(error)
                request.refuse(
                    Refusal("internal_error", "The gateway could not send this request.")
                )

    def _polled(self, replica: Replica) -> None:
        self.sizes.note_memory(replica.capacity.memory_tokens)
        if replica.state == "down" and (link := self.fleet.links.get(replica)):
            self.stalls.note_down(link)
        self.promises.note_poll(replica)
        self.dispatch()

    def sweep(self, now: float) -> None:
        for request in list(self.live):
            request.tick(now)
        self.fleet.sweep(now)
        self.stalls.sweep(now)
        self.ejections.sweep(now)
        self.quarantine.sweep(now)
        self.promises.sweep(now)
        if self.scheduler.waiting:
            for ticket in self.scheduler.stranded(now):
                if ticket.owner is not None and ticket.replica is None:
                    ticket.owner.strand()
            self.dispatch()

    def can_serve(self, now: float) -> bool:
        return not self.stopping and any(
            replica.state in ("ready", "silent")
            and replica.exclusions.keys() <= YIELDING
            and (replica.breaker.allows(EVERYBODY, now) or replica.breaker.state == "probing")
            for replica in self.scheduler.replicas
        )

    def move_off(self, link: Link, reason: str) -> None:
        """Take every request off a replica. Exclude it first, or they may come straight back."""
        for attempt in list(link.attempts):
            if attempt in link.attempts:
                attempt.stop(Verdict.MOVED, reason)

    def note_trouble(self, link: Link, verdict: Verdict, now: float) -> None:
        if verdict is Verdict.BUSY:
            link.replica.capacity.note_busy(link.replica.slots - 1, now)
        if verdict is not Verdict.REJECTED:
            link.woken.set()  # it may be down or loading, and a poll will say

    def find_model(self, tenant: Tenant, name: str | None, observed: list[str]) -> Model | None:
        """Raises Refusal. A request may leave `model` out where there is only one."""
        catalog = self.scheduler.catalog
        model = catalog.models.get(name) if name else catalog.sole_model()
        if model is None or tenant.models is None:
            return model
        if tenant.models_limit.refuses(not tenant.lists(name or "", model.name), observed):
            message = f"This key may not use {quoted(name or model.name)}. See GET /v1/models."
            raise Refusal("forbidden", message, "model")
        return model

    def known_name(self, asked: str | None) -> str:
        """The model that was meant, even while it is down. Empty if only the caller knows it."""
        if model := self.scheduler.catalog.models.get(asked or ""):
            return model.name
        models = self.config.models.items()
        return next((name for name, own in models if asked in (name, *own.aliases)), "")

    async def wait_for_model(self, tenant: Tenant, name: str | None, observed: list[str]) -> Model:
        """Raises Refusal."""
        catalog = self.scheduler.catalog
        if not self.find_model(tenant, name, observed) and (name or not catalog.models):
            await self.fleet.refresh(lambda: self.find_model(tenant, name, observed))
        if model := self.find_model(tenant, name, observed):
            return model
        if catalog.may_appear(name):
            message = "No replica that could serve this model is up yet. Try again shortly."
            raise Refusal("unavailable", message, retry_after_s=1)
        if name is None:
            raise invalid("'model' is required. GET /v1/models lists them.", "model")
        raise model_not_found(name)

    def describe_size(self, api: Api, body: Body, model: Model, size: Size) -> bytes:
        """The reply to a request for a count."""
        if api.shape == "anthropic":
            return dumps({"input_tokens": size.tokens})
        most, fits = self.sizes.max_input_tokens(model), self.sizes.fits(body, model, size, [])
        return dumps(
            {
                "model": model.name,
                "input_tokens": size.tokens,
                "exact": size.exact,
                "counted_by": size.counted_by,
                "max_input_tokens": None if most == math.inf else most,
                "fits": fits,
                "lane": self.scheduler.lanes[self.sizes.lane(size)].name if fits else None,
            }
        )


def model_not_found(name: str) -> Refusal:
    message = f"The model {quoted(name)} does not exist. GET /v1/models lists those that do."
    return Refusal("model_not_found", message, "model")
