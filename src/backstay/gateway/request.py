"""The life of one request, from top to bottom: size, admit, queue, attempt, relay, settle.

It was identified before its body was read (`routes.py`), and the scheduler routes it. Each phase
calls the next, and only those that must wait use a task or a timer (benchmarks/cost). Whatever
happens, it ends in `_settle`, the one place where what it holds is released.
"""

import asyncio
import math
import time
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct, field

from backstay.gateway import endings
from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.gateway.call import Call
from backstay.gateway.caller import Caller
from backstay.gateway.sizer import INLINE_BYTES
from backstay.policy.breaker import EVERYBODY
from backstay.policy.catalog import Model
from backstay.policy.lanes import Lane
from backstay.policy.replica import Replica
from backstay.policy.retry import SAME_REPLICA_PAUSE_S
from backstay.policy.sizing import Size
from backstay.policy.tenant import Tenant
from backstay.policy.ticket import Ticket
from backstay.records.request import AttemptRecord, RequestRecord, new_request_id
from backstay.records.verdict import FAILURES, Verdict
from backstay.wire import http
from backstay.wire.answers import Answer
from backstay.wire.apis import Api
from backstay.wire.body import Body, cap_output, read_body
from backstay.wire.refusal import Refusal

if TYPE_CHECKING:
    from backstay.gateway.traffic import Traffic

# A plain call shows no progress, so its output so far is taken to grow at this rate.
PLAIN_TOKENS_PER_S = 50
_OK = Verdict.OK


class Request(Struct, eq=False):
    _traffic: "Traffic"
    _caller: Caller
    _call: Call
    _api: Api
    _tenant: Tenant
    _ticket: Ticket
    _session: str
    _id: str = field(default_factory=new_request_id)
    _arrived_s: float = field(default_factory=monotonic)
    _deadline_s: float = math.inf
    _body: Body | None = None
    _model: str = ""
    _lane: Lane | None = None
    _admitted: bool = False
    _input_tokens: int = 0
    _queue_s: float = 0.0
    _first_token_s: float | None = None
    _progress_s: float | None = None
    _attempt: Attempt | None = None
    _attempts: list[AttemptRecord] = []
    _failure: tuple[Replica, Verdict] | None = None  # not yet told to its breaker
    _waiting: asyncio.Task[None] | asyncio.TimerHandle | None = None
    _timer: asyncio.TimerHandle | None = None

    # Size

    def start(self) -> None:
        traffic, data = self._traffic, self._call.body
        self._caller.listener = self._ticket.owner = self
        self._call.reply_headers += f"x-request-id: {self._id}\r\n".encode()
        traffic.live.add(self)
        try:
            if len(data) <= INLINE_BYTES:
                data = bytes(data)
                body = self._body = read_body(self._api, data, traffic.sizes.scan_above_bytes)
                if body.stream and self._tenant.has_quota:  # no usage may come to correct it
                    body = self._body = read_body(self._api, data, 0)
                model = traffic.find_model(self._tenant, body.model, self._ticket.observed)
                if (
                    model
                    and not self._api.counts_only
                    and (size := traffic.sizes.rough(body, model))
                ):
                    self._admit(body, model, size)
                    return
        except Refusal as refusal:
            self.refuse(refusal)
            return
        self._waiting = asyncio.create_task(self._size_slowly())
        self._deadline_s = self._arrived_s + traffic.timeout.enforced
        self.tick(monotonic())

    async def _size_slowly(self) -> None:
        """For a large body, a prompt near a limit, or a model that no replica has named yet."""
        traffic, api, ticket = self._traffic, self._api, self._ticket
        try:
            if not api.counts_only:  # one who will be refused anyway should cost no work
                self._tenant.check(ticket.caller[1], self._session, 0, [], monotonic())
            body = self._body = self._body or await traffic.sizer.read(ticket, api, self._call.body)
            model = await traffic.wait_for_model(self._tenant, body.model, ticket.observed)
            size = None if api.counts_only else traffic.sizes.rough(body, model)
            size = size or await traffic.sizer.count(ticket, api, body, model)
            self._waiting = None
            if api.counts_only:
                self._settle(200, "")
                self._caller.reply(200, http.JSON, traffic.describe_size(api, body, model, size))
            else:
                self._admit(body, model, size)
        except Refusal as refusal:
            self.refuse(refusal)
        except Exception as error:
            log_bug(error)
            self.refuse(Refusal("internal_error", "The gateway could not size this request."))

    # Admit

    def _admit(self, body: Body, model: Model, size: Size) -> None:
        """Raises Refusal."""
        traffic, ticket, tenant, now = self._traffic, self._ticket, self._tenant, monotonic()
        self._model = model.name
        self._input_tokens = ticket.tokens = size.tokens
        if body.user and not ticket.caller[1]:
            ticket.caller = tenant.name, traffic.identity.claim(body.user)
        traffic.sizes.place(ticket, body, model, size)
        lane = self._lane = traffic.scheduler.lanes[ticket.lane]
        tenant.admit(ticket.caller[1], self._session, size.tokens, ticket.observed, now)
        self._admitted = True
        if self._api.output_fields:
            ticket.slots = body.prompts * body.choices
            if traffic.sizes.caps_output:
                self._cap_output(body, model, size)
        self._deadline_s = self._arrived_s + lane.deadline_s
        if self._deadline_s - now < traffic.horizon_s:
            self._arm_deadline(now)
        self._queue(now)

    def _cap_output(self, body: Body, model: Model, size: Size) -> None:
        if cap := self._traffic.sizes.output_cap(body, model, size, self._ticket.observed):
            if cap != body.max_tokens:
                self._call.reply_headers += b"x-backstay-max-output-tokens: %d\r\n" % cap
            cap_output(self._api, body, cap)

    # Queue

    def _queue(self, now: float) -> None:
        traffic, ticket = self._traffic, self._ticket
        traffic.retries.requests += 1
        shed = traffic.scheduler.submit(ticket, now)
        if ticket.replica is not None:
            self.attempt(now)
            return
        if shed is not None:
            shed.owner.refuse(endings.shed(traffic.scheduler.lanes[ticket.lane].name))
        traffic.dispatch()
        traffic.fleet.hurry(now)

    # Attempt

    def attempt(self, now: float) -> None:
        """The scheduler has given the ticket room on a replica."""
        traffic, ticket, body = self._traffic, self._ticket, self._body
        assert ticket.replica is not None and body is not None
        if ticket.queued_s:
            self._queue_s += now - ticket.queued_s
            ticket.queued_s = 0.0
        api, link = self._api, traffic.fleet.links[ticket.replica]
        headers, payload = traffic.outbound.build(self._call, body, self._model)
        head = link.pool.head(api.path, payload, headers)
        attempt = self._attempt = Attempt(self, api, link, Answer(api, ticket.slots), head, payload)
        link.attempts.add(attempt)
        attempt.start(now)

    def conclude(self, attempt: Attempt, verdict: Verdict) -> None:
        """An attempt has ended. Its verdict decides the blame, the retry and the reply."""
        replica, now = attempt.link.replica, monotonic()
        self._attempt = None
        attempt.link.attempts.remove(attempt)
        self._attempts.append(AttemptRecord(replica.name, verdict))
        if verdict is _OK:
            attempt.link.heard_s = now
            self._failure = None
            replica.breaker.succeed(self._ticket)
            self._settle(200, "", attempt)
            self._deliver(attempt)
        elif verdict not in (Verdict.CANCELLED, Verdict.EXPIRED):
            if verdict in FAILURES:
                self._failure = replica, verdict
            self._traffic.note_trouble(attempt.link, verdict, now)
            if attempt.flowing or not self._retry(replica, verdict, now):
                self._give_up(attempt, verdict)

    def _retry(self, replica: Replica, verdict: Verdict, now: float) -> bool:
        """On another replica if there is one, and otherwise on the same one after a pause."""
        scheduler, ticket = self._traffic.scheduler, self._ticket
        elsewhere = any(other is not replica for other in scheduler.able(ticket, now))
        again = verdict is not Verdict.MISSING and not replica.breaker.is_probe(ticket)
        if not (elsewhere or again):
            return False
        if not self._traffic.retries.allows(verdict, len(self._attempts), now):
            return False
        scheduler.release(ticket)
        ticket.tokens = self._input_tokens
        if elsewhere:
            self._blame(now)
            replica.breaker.leave(ticket)
            ticket.avoid += (replica,)
            self._requeue()
        else:
            ticket.avoid = tuple(other for other in scheduler.replicas if other is not replica)
            loop = asyncio.get_running_loop()
            self._waiting = loop.call_later(SAME_REPLICA_PAUSE_S, self._requeue)
            self._traffic.dispatch()
        return True

    def _requeue(self) -> None:
        self._waiting, now = None, monotonic()
        self._traffic.scheduler.resubmit(self._ticket, now)
        self._traffic.dispatch()
        if self._ticket.replica is None and not self._traffic.scheduler.able(self._ticket, now):
            self.strand()

    def _blame(self, now: float) -> None:
        """Count this request against a replica's breaker: once, when it leaves that replica."""
        if self._failure is not None:
            replica, verdict = self._failure
            culprit = EVERYBODY if verdict is Verdict.UNREACHABLE else self._ticket.caller
            replica.breaker.fail(self._ticket, culprit, now)
            self._failure = None

    # Relay

    def relay(self, attempt: Attempt, data: bytes) -> None:
        if attempt.flowing:
            self._caller.write(data)
            return
        attempt.flowing, self._first_token_s = True, monotonic()
        self._caller.begin(200, attempt.headers + self._labels(attempt), data)
        if self._ticket.slots == 1:
            attempt.write_chunk = self._caller.chunk_writer()
        self._note_output(attempt, attempt.tokens, self._first_token_s)

    def _note_output(self, attempt: Attempt, output_tokens: int, now: float) -> None:
        growth = self._input_tokens + output_tokens - self._ticket.tokens
        if growth > 0:
            self._traffic.scheduler.grow(self._ticket, growth)
            if attempt.is_stream:
                self._progress_s = attempt.link.heard_s = now

    def caller_paused(self, paused: bool) -> None:
        if self._attempt is not None:
            self._attempt.pause(paused)

    def _deliver(self, attempt: Attempt) -> None:
        if attempt.flowing:
            self._caller.end(attempt.held)
        else:
            self._caller.reply(
                attempt.status, attempt.headers + self._labels(attempt), attempt.held
            )

    def _labels(self, attempt: Attempt) -> bytes:
        if observed := self._ticket.observed:
            return attempt.link.header + http.header("x-backstay-observed", ", ".join(observed))
        return attempt.link.header

    # Settle

    def _give_up(self, attempt: Attempt, verdict: Verdict) -> None:
        if not attempt.flowing and endings.passes_through(verdict, attempt.status):
            self._settle(attempt.status, endings.ENGINE_REASONS[verdict], attempt)
            self._deliver(attempt)
        else:
            self._end_with(endings.failed(attempt, verdict, len(self._attempts)), attempt)

    def strand(self) -> None:
        """No replica is left that could serve it."""
        self.refuse(endings.stranded(self._model, self._attempts))

    def refuse(self, refusal: Refusal, verdict: Verdict = Verdict.CANCELLED) -> None:
        """End the request from outside, in whatever phase it is."""
        attempt = self._attempt
        if attempt is not None:
            attempt.stop(verdict)
        self._end_with(refusal, attempt)

    def _end_with(self, refusal: Refusal, attempt: Attempt | None) -> None:
        self._settle(refusal.status, refusal.code, attempt)
        if attempt is None or not attempt.flowing:
            self._caller.reply(
                refusal.status, http.refusal_headers(refusal), self._api.error_body(refusal)
            )
        elif attempt.is_stream:
            event = self._api.error_event(refusal, attempt.answer.sequence_number)
            self._caller.end(attempt.held + event)
        else:
            self._caller.abort()  # half a JSON body has no way to carry an error

    def caller_left(self) -> None:
        attempt = self._attempt
        if attempt is not None:
            attempt.stop(Verdict.CANCELLED)
        silence_s = monotonic() - (self._progress_s or self._arrived_s)
        self._settle(endings.LEFT, endings.why_left(silence_s), attempt)

    def tick(self, now: float) -> None:
        """About once a second. A timer for each request would cost more than these visits."""
        if self._deadline_s - now < self._traffic.horizon_s:
            self._arm_deadline(now)
        attempt, ticket, body = self._attempt, self._ticket, self._body
        if attempt is None or body is None:
            return
        if self._first_token_s is not None:
            self._note_output(attempt, attempt.tokens, now)
            # One long answer that is plainly flowing must not keep a breaker half open.
            breaker = attempt.link.replica.breaker
            flowed_s = (self._progress_s or 0) - self._first_token_s
            if breaker.is_probe(ticket) and flowed_s >= breaker.cooldown_s:
                breaker.succeed(ticket)
        elif self._api.output_fields and not body.stream:
            running_s = now - self._arrived_s - self._queue_s
            output = int(min(running_s * PLAIN_TOKENS_PER_S, body.max_tokens or math.inf))
            self._note_output(attempt, output * ticket.slots, now)

    def _arm_deadline(self, now: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(self._deadline_s - now, self._expire)

    def _expire(self) -> None:
        limit_s = self._deadline_s - self._arrived_s
        self.refuse(endings.expired(limit_s, started=bool(self._attempt)), Verdict.EXPIRED)

    def _settle(self, status: int, reason: str, attempt: Attempt | None = None) -> None:
        traffic, ticket, now = self._traffic, self._ticket, monotonic()
        traffic.live.remove(self)
        self._caller.listener = ticket.owner = None
        if self._waiting is not None:
            self._waiting.cancel()
        if self._timer is not None:
            self._timer.cancel()
        used_input, used_output = endings.tokens_used(
            attempt, status, self._input_tokens, ticket.tokens
        )
        if self._admitted:
            if self._failure is not None:
                self._blame(now)
            if attempt is not None and status != 200:
                attempt.link.replica.breaker.leave(ticket)
            traffic.scheduler.release(ticket, used_output)
            self._tenant.release(ticket.caller[1])
            if self._tenant.is_limited:
                self._settle_quotas(status, used_input + used_output, now)
        if not self._api.counts_only:
            if self._lane is not None and now - self._arrived_s > self._lane.observed_deadline_s:
                self._lane.observe_duration(now - self._arrived_s, ticket.observed)
            traffic.record(self._record(status, reason, attempt, used_input, used_output, now))
        if traffic.scheduler.waiting:
            traffic.dispatch()

    def _settle_quotas(self, status: int, used_tokens: int, now: float) -> None:
        """The caller pays for the tokens used. A refusal spends nothing at all."""
        tenant, user, observed = self._tenant, self._ticket.caller[1], self._ticket.observed
        tenant.spend_tokens(used_tokens - self._input_tokens, observed, now)
        if status != 200 and not used_tokens:
            tenant.refund_turn(user, self._session)
            if status in (429, 503) or (not self._attempts and status == 400):
                tenant.refund_rate(user, observed, now)

    def _record(
        self,
        status: int,
        reason: str,
        attempt: Attempt | None,
        used_input: int,
        used_output: int,
        now: float,
    ) -> RequestRecord:
        first_token_s = None
        if attempt is not None and attempt.is_stream and attempt.tokens:
            first_token_s = (self._first_token_s or now) - self._arrived_s
        if attempt is None and self._ticket.queued_s:
            self._queue_s += now - self._ticket.queued_s
        return RequestRecord(
            self._id,
            time.time() - (now - self._arrived_s),
            self._api.name,
            self._tenant.name,
            self._model,
            self._lane.name if self._lane else "",
            self._body is not None and self._body.stream,
            200 if attempt is not None and attempt.flowing else status,
            endings.outcome(status, reason),
            reason,
            self._queue_s,
            first_token_s,
            now - self._arrived_s,
            used_input or self._input_tokens,
            used_output,
            self._attempts,
            self._ticket.observed,
        )
