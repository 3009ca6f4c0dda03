"""`POST /v1/feedback`: checks a report, and passes it to the control process, which keeps it."""

import asyncio
from collections import Counter
from time import monotonic
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

import msgspec

from backstay.config.schema import Admin, Config, Replica
from backstay.config.values import Address
from backstay.gateway.bugs import log_bug
from backstay.gateway.call import Call
from backstay.gateway.caller import Caller
from backstay.gateway.traffic import Traffic
from backstay.gateway.upstream import Pool
from backstay.policy.bucket import Bucket
from backstay.records.feedback import ADMIN_ROUTE, CATEGORIES, REQUEST_ID
from backstay.records.request import new_request_id
from backstay.wire import apis, http
from backstay.wire.lenient import dumps
from backstay.wire.refusal import Refusal, invalid, quoted

PATH = b"/v1/feedback"
MAX_BODY_BYTES = 64 * 2**10
MAX_IN_FLIGHT = 128  # half of the admin port's connections
MAX_IN_FLIGHT_FOR_ONE = 32
WAIT_S = 5.0
_RETRY_S = 5
_FULL_RETRY_S = 3600
_SHAPE = 'Send {"request_id": ID, "category": CATEGORY}.'
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Allowance:
    """What each tenant's reports may use."""

    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}
        self.in_flight: dict[asyncio.Task[None], str] = {}  # with each one's tenant

    def reconfigure(self, config: Config, now: float) -> None:
        old, own = self._buckets, config.feedback
        names = config.tenants or ["default"]
        self._buckets = {name: Bucket(own.burst, own.per_second, now) for name in names}
        for name in old.keys() & self._buckets.keys():
            self._buckets[name].take_over(old[name], now)

    def spend(self, tenant: str, now: float) -> None:
        """Raises Refusal."""
        if (bucket := self._buckets.get(tenant)) is None:  # a reload came during the upload
            raise Refusal("invalid_api_key", "The API key is no longer valid.")
        if wait_s := bucket.wait_s(1, now):
            message = f"This key may send {bucket.per_second:g} reports a second. Send it later."
            raise Refusal("rate_limited", message, retry_after_s=wait_s)
        if Counter(self.in_flight.values())[tenant] >= MAX_IN_FLIGHT_FOR_ONE:
            message = f"This key has {MAX_IN_FLIGHT_FOR_ONE} reports in flight. Send it later."
            raise Refusal("tenant_concurrency", message, retry_after_s=1)
        if len(self.in_flight) >= MAX_IN_FLIGHT:
            message = f"The gateway has {MAX_IN_FLIGHT} reports in flight. Send it later."
            raise Refusal("overloaded", message, retry_after_s=1)
        bucket.spend(1, now)


# A reload makes new routes for the same traffic, and must refill nothing.
_allowances: WeakKeyDictionary[Traffic, Allowance] = WeakKeyDictionary()


class FeedbackRoute:
    """It leaves no record, so a report is no part of any objective."""

    def __init__(self, config: Config, traffic: Traffic) -> None:
        self._admin = config.admin
        self._pseudonym = traffic.pseudonym
        self._allowance = _allowances.setdefault(traffic, Allowance())
        self._allowance.reconfigure(config, monotonic())

    def take(self, caller: Caller, call: Call) -> None:
        assert call.tenant is not None
        tenant, user, in_flight = call.tenant.name, call.claims.user, self._allowance.in_flight
        call.reply_headers += http.header("x-request-id", new_request_id())
        try:
            report = _read(call.body)
            self._allowance.spend(tenant, monotonic())
        except Refusal as refusal:
            _refuse(caller, refusal)
            return
        sender = {"tenant": tenant, "user": user and self._pseudonym(tenant, user)}
        task = asyncio.create_task(self._answer(caller, report, sender))
        in_flight[task] = tenant
        task.add_done_callback(in_flight.pop)

    async def _answer(self, caller: Caller, report: dict[str, str], sender: dict[str, str]) -> None:
        try:
            await _pass_on(self._admin, report | sender)
        except Refusal as refusal:
            _refuse(caller, refusal)
        except Exception as error:  # the caller must not be left waiting
            log_bug(error)
            _refuse(caller, Refusal("internal_error", "The gateway could not pass this on."))
        else:
            caller.reply(202, http.JSON, dumps({**report, "status": "received"}))


def _read(body: bytes | bytearray) -> dict[str, str]:
    """Raises Refusal, which repeats no value: one may be a user's own words."""
    if len(body) > MAX_BODY_BYTES:
        message = f"A report is at most {MAX_BODY_BYTES} bytes, and takes no free text. {_SHAPE}"
        raise Refusal("body_too_large", message)
    try:
        fields = msgspec.json.decode(body, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise invalid(f"The body is not a JSON object. {_SHAPE}") from None
    for name in fields:
        if name not in ("request_id", "category"):
            message = f"A report takes no free text, and no field {quoted(name)}. {_SHAPE}"
            raise invalid(message, name[:80])
    if not isinstance(fields.get("request_id"), str):
        message = "'request_id' is required: the x-request-id header of the answer, as a string."
        raise invalid(message, "request_id")
    if fields.get("category") not in CATEGORIES:
        raise invalid(f"'category' must be one of {', '.join(CATEGORIES)}.", "category")
    if not REQUEST_ID.fullmatch(fields["request_id"]):
        raise _not_found()
    return fields


async def _pass_on(admin: Admin, fields: dict[str, str]) -> None:
    """Raises Refusal."""
    status = 0
    if admin.token:  # without one, this gateway has no control process
        host, port = admin.listen
        url = f"http://{Address(_ANY_ADDRESS.get(host, host), port)}"
        pool = Pool(Replica.model_construct(url=url, api_key=admin.token))
        try:
            async with asyncio.timeout(WAIT_S):
                status, _ = await pool.fetch(f"{ADMIN_ROUTE}?{urlencode(fields)}", b"")
        except OSError:
            pass
        finally:
            pool.close_idle()
    if status == 404:
        raise _not_found()
    if status == 429:
        message = "This key has as many reports waiting as it may, until some are read or expire."
        raise Refusal("queue_full", message, retry_after_s=_FULL_RETRY_S)
    if status != 202:
        message = "Reports cannot be taken just now. Send it again; a repeat counts once."
        raise Refusal("unavailable", message, retry_after_s=_RETRY_S)


def _not_found() -> Refusal:
    message = "This key has no finished request with that id. Send the answer's x-request-id."
    return Refusal("request_not_found", message, "request_id")


def _refuse(caller: Caller, refusal: Refusal) -> None:
    caller.reply(refusal.status, http.refusal_headers(refusal), apis.openai_error_body(refusal))
