"""The life of one request, from top to bottom: size, admit, queue, attempt, relay, settle.

It was identified before its body was read (`routes.py`), and the scheduler routes it. Each phase
calls the next, and only those that must wait use a task or a timer (benchmarks/cost). Whatever
happens, it ends in `settle`, the one place where what it holds is released. What follows a failed
attempt is in `recovery.py`.
"""

import asyncio
import math
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct, field

from backstay.gateway import endings, fallback, recovery, resume, settlement
from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.gateway.call import Call
from backstay.gateway.outbound import must_add_usage
from backstay.gateway.reply import KEEP_ALIVE_S, Reply
from backstay.gateway.sizer import INLINE_BYTES
from backstay.gateway.tries import Tries
from backstay.policy.catalog import Model
from backstay.policy.failover import Failover
from backstay.policy.lanes import Lane
from backstay.policy.poison import PROBATION_S, STREAM_PROBATION_S
from backstay.policy.sizing import Size
from backstay.policy.tenant import Tenant
from backstay.policy.ticket import Ticket
from backstay.records.pseudonym import shortened
from backstay.records.request import AttemptRecord, new_request_id
from backstay.records.verdict import Verdict
from backstay.wire import http
from backstay.wire.answers import Answer
from backstay.wire.apis import Api
from backstay.wire.body import Body, cap_output, read_body
from backstay.wire.refusal import Refusal
from backstay.wire.transcript import Transcript

if TYPE_CHECKING:
    from backstay.gateway.traffic import Traffic

# A plain call shows no progress, so its output so far is taken to grow at this rate.
PLAIN_TOKENS_PER_S = 50
_OK = Verdict.OK


class Request(Struct, eq=False):
    traffic: "Traffic"
    reply: Reply
    call: Call
    api: Api
    tenant: Tenant
    ticket: Ticket
    tries: Tries
    id: str = field(default_factory=new_request_id)
    arrived_s: float = field(default_factory=monotonic)
    _deadline_s: float = math.inf
    body: Body | None = None
    model: str = ""
    lane: Lane | None = None
    is_admitted: bool = False
    input_tokens: int = 0
    queue_s: float = 0.0
    first_token_s: float | None = None
    _progress_s: float | None = None
    running: Attempt | None = None
    failover: Failover | None = None
    degraded: fallback.Degraded | None = None
    was_hedged: bool = False
    waiting: asyncio.Task[None] | asyncio.TimerHandle | None = None
    _timer: asyncio.TimerHandle | None = None

    # Size

    def start(self) -> None:
        traffic, data = self.traffic, self.call.body
        self.reply.caller.listener = self.ticket.owner = self
        self.call.reply_headers += f"x-request-id: {self.id}\r\n".encode()
        traffic.live.add(self)
        try:
            if len(data) <= INLINE_BYTES:
                data = bytes(data)
                body = self.body = read_body(self.api, data, traffic.sizes.scan_above_bytes)
                if body.stream and self.tenant.has_quota:  # if it breaks, no usage corrects it
                    body = self.body = read_body(self.api, data, 0)
                model = traffic.find_model(self.tenant, body.model, self.ticket.observed)
                if (
                    model
                    and not self.api.counts_only
                    and (size := traffic.sizes.rough(body, model))
                ):
                    self._admit(body, model, size)
                    return
        except Refusal as refusal:
            self.refuse(refusal)
            return
        self.waiting = asyncio.create_task(self._size_slowly())
        self._deadline_s = self.arrived_s + traffic.timeout.enforced
        self.tick(monotonic())

    async def _size_slowly(self) -> None:
        """For a large body, a prompt near a limit, or a model that no replica has named yet."""
        traffic, api, ticket = self.traffic, self.api, self.ticket
        try:
            if not api.counts_only:  # one who will be refused anyway should cost no work
                self.tenant.check(ticket.caller[1], self.ticket.session, 0, [], monotonic())
            body = self.body = self.body or await traffic.sizer.read(ticket, api, self.call.body)
            try:
                model = await traffic.wait_for_model(self.tenant, body.model, ticket.observed)
            except Refusal as refusal:
                model = fallback.stand_in(self, refusal)
            size = None if api.counts_only else traffic.sizes.rough(body, model)
            size = size or await traffic.sizer.count(ticket, api, body, model)
            self.waiting = None
            if api.counts_only:
                self.settle(200, "")
                counted = traffic.describe_size(api, body, model, size)
                self.reply.caller.reply(200, http.JSON, counted)
            else:
                self._admit(body, model, size)
        except Refusal as refusal:
            self.refuse(refusal)
        except Exception as error:
            log_bug(error, self.id)
            self.refuse(Refusal("internal_error", "The gateway could not size this request."))

    # Admit

    def _admit(self, body: Body, model: Model, size: Size) -> None:
        """Raises Refusal."""
        traffic, ticket, tenant, now = self.traffic, self.ticket, self.tenant, monotonic()
        self.model = model.name
        self.input_tokens = ticket.tokens = size.tokens
        if body.user and not ticket.caller[1]:
            ticket.caller = tenant.name, shortened(body.user)
        if traffic.quarantine.entries:
            self._check_quarantine(now)
        traffic.sizes.place(ticket, body, model, size)
        lane = self.lane = traffic.scheduler.lanes[ticket.lane]
        tenant.admit(ticket.caller[1], self.ticket.session, size.tokens, ticket.observed, now)
        self.is_admitted = True
        if self.api.output_fields:
            ticket.slots = body.prompts * body.choices
            if traffic.sizes.caps_output:
                self.cap_output(body, model, size)
        self._deadline_s = self.arrived_s + lane.deadline_s
        if self._deadline_s - now < traffic.horizon_s:
            self._arm_deadline(now)
        self.queue(now)

    def _check_quarantine(self, now: float) -> None:
        if left_s := self.traffic.quarantine.left_s(self.tenant.name, self.call.body, now):
            raise endings.quarantined(left_s)

    def cap_output(self, body: Body, model: Model, size: Size) -> None:
        if cap := self.traffic.sizes.output_cap(body, model, size, self.ticket.observed):
            if cap != body.max_tokens:
                self.call.reply_headers += b"x-backstay-max-output-tokens: %d\r\n" % cap
            cap_output(self.api, body, cap)

    # Queue

    def queue(self, now: float) -> None:
        traffic, ticket = self.traffic, self.ticket
        traffic.requests += 1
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
        traffic, ticket, body = self.traffic, self.ticket, self.body
        assert ticket.replica is not None and body is not None
        if ticket.queued_s:
            self.queue_s += now - ticket.queued_s
            ticket.queued_s = 0.0
        api, link, tries = self.api, traffic.fleet.links[ticket.replica], self.tries
        if tries.failure is not None and tries.failure[0] is not ticket.replica:
            tries.leave(None, now)
        if (failover := self.failover) is not None and failover.first_failure:
            body = failover.next_body(link.engine)
            failover.resumes += 1
            self.reply.comment(b"resumed, " + link.header.rstrip(), now)
        adds_usage = body.stream and must_add_usage(api, body, link)
        payload = traffic.outbound.build(self.call, body, self.model, adds_usage)
        head, answer = (
            link.pool.head(api.path, payload, self.call.claims.passed_on),
            Answer(api, ticket.slots, adds_usage),
        )
        attempt = Attempt(self, api, link, answer, head, payload, self.model, ticket.tokens, now)
        self.running = attempt
        link.attempts.add(attempt)
        attempt.start(now)
        if ticket.is_suspect:
            probation_s = STREAM_PROBATION_S if body.stream else PROBATION_S
            self.waiting = asyncio.get_running_loop().call_later(probation_s, self.acquit)

    def could_move(self) -> bool:
        return recovery.could_move(self)

    def acquit(self) -> None:
        self.traffic.scheduler.acquit(self.ticket)
        self.traffic.dispatch()

    def conclude(self, attempt: Attempt, verdict: Verdict) -> None:
        """An attempt has ended. Its verdict decides the blame, the retry and the reply."""
        link, now = attempt.link, monotonic()
        self.running = None
        link.attempts.remove(attempt)
        if verdict is _OK and not self.tries.has_details:
            self.tries.records.append(AttemptRecord(link.replica.name, verdict))
        else:
            self.tries.note_end(attempt, verdict, self.arrived_s, now)
        if verdict is _OK:
            link.heard_s = link.answered_s[self.model] = attempt.ended_s = now
            link.finished = attempt
            if link.tap is not None:
                link.tap(attempt)
            self.tries.failure = None
            link.replica.breaker.succeed(self.ticket)
            if self.failover is not None or self.reply.has_begun:
                self._finish_stream(attempt)
            else:
                self.settle(200, "", attempt)
                self.reply.deliver(attempt)
        elif verdict not in (Verdict.CANCELLED, Verdict.EXPIRED):
            recovery.recover(self, attempt, verdict, now)

    # Relay

    def transcript(self, attempt: Attempt) -> Transcript:
        assert self.body is not None
        if self.failover is None:
            self.failover = resume.new_failover(self.traffic, self.tenant.name, self.api, self.body)
        attempt.has_tools = self.body.has_tools
        return self.failover.transcript

    def note_first_token(self, attempt: Attempt) -> None:
        now = attempt.first_token_s = monotonic()
        attempt.link.stall_rule.note_first_token(attempt.prompt_tokens, now - attempt.began_s)
        self.traffic.hedges.note_wait(self, attempt, now)

    def relay(self, attempt: Attempt, data: bytes) -> None:
        self.reply.relay(attempt, data)
        if not attempt.flowing:
            attempt.flowing, now = True, monotonic()
            if self.first_token_s is None and self.failover is not None:
                self.first_token_s, self.failover.version = now, attempt.link.replica.version
            if self.ticket.slots == 1:
                attempt.write_chunk = self.reply.caller.chunk_writer()
            if self.reply.caller.paused:
                attempt.pause(True)
            self._note_tokens(attempt, now)

    def caller_paused(self, paused: bool) -> None:
        if self.running is not None:
            self.running.pause(paused)

    def tick(self, now: float) -> None:
        """At least once a second. A timer for each request would cost more than these visits."""
        if self.ticket.owner is None:  # it ended during this sweep
            return
        if self._deadline_s - now < self.traffic.horizon_s:
            self._arm_deadline(now)
        attempt, body, reply = self.running, self.body, self.reply
        if body is None:
            return
        if (
            self.ticket.is_suspect
            and (crashes := self.tries.crashes)
            and crashes.were_harmless(now)
        ):
            self.acquit()
        if body.stream or self.failover is not None:
            if attempt is not None and attempt.tokens > attempt.noted_tokens:
                self._note_tokens(attempt, now)
            is_silent = now - (reply.sent_s or self.arrived_s) >= KEEP_ALIVE_S
            if is_silent and (attempt is None or attempt.is_stream or not attempt.status):
                reply.comment(b"waiting", now)
        elif attempt is not None and self.api.output_fields:
            output = min((now - attempt.began_s) * PLAIN_TOKENS_PER_S, body.max_tokens or math.inf)
            tokens = self.input_tokens + int(output) * self.ticket.slots
            self.traffic.scheduler.grow(self.ticket, tokens - self.ticket.tokens)

    def _note_tokens(self, attempt: Attempt, now: float) -> None:
        ticket, link = self.ticket, attempt.link
        self.traffic.scheduler.grow(ticket, attempt.tokens - attempt.noted_tokens)
        attempt.noted_tokens = attempt.tokens
        self._progress_s = link.heard_s = link.answered_s[self.model] = now
        if self.failover is not None and self.failover.transcript.compact():
            self.reply.sent_s = now
        if ticket.is_suspect:
            self.acquit()
        # One long answer that is plainly flowing must not keep a breaker half open.
        breaker = link.replica.breaker
        if breaker.is_probe(ticket) and now - attempt.began_s >= breaker.cooldown_s:
            breaker.succeed(ticket)

    # Settle

    def _finish_stream(self, attempt: Attempt) -> None:
        failover = self.failover
        if self.reply.has_begun and not (attempt.is_stream or attempt.flowing):
            attempt.reason = "it answered a stream with a plain reply"
            recovery.give_up(self, attempt, Verdict.FAILED)
            return
        if failover is not None and failover.transcript.seam and failover.transcript.seam.stopped:
            attempt.held = failover.closing("stop", self.input_tokens)
        self.settle(200, "", attempt)
        self.reply.deliver(attempt)

    def strand(self) -> None:
        recovery.strand(self)

    def refuse(self, refusal: Refusal, verdict: Verdict = Verdict.CANCELLED) -> None:
        """End the request from outside, in whatever phase it is."""
        attempt = self.running
        if attempt is not None:
            attempt.stop(verdict)
        self.end_with(refusal, attempt)

    def end_with(self, refusal: Refusal, attempt: Attempt | None) -> None:
        if not fallback.take_over(self, refusal, attempt):
            self.settle(refusal.status, refusal.code, attempt)
            self.reply.refuse(refusal)

    def caller_left(self) -> None:
        attempt = self.running
        if attempt is not None:
            attempt.stop(Verdict.CANCELLED)
        silence_s = monotonic() - (self._progress_s or self.arrived_s)
        self.settle(endings.LEFT, endings.why_left(silence_s), attempt)

    def _arm_deadline(self, now: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(self._deadline_s - now, self._expire)

    def _expire(self) -> None:
        limit_s = self._deadline_s - self.arrived_s
        self.refuse(endings.expired(limit_s, started=bool(self.running)), Verdict.EXPIRED)

    def settle(self, status: int, reason: str, attempt: Attempt | None = None) -> None:
        traffic, ticket, now = self.traffic, self.ticket, monotonic()
        traffic.live.remove(self)
        self.reply.caller.listener = ticket.owner = None
        if self.waiting is not None:
            self.waiting.cancel()
        if self._timer is not None:
            self._timer.cancel()
        used_input, used_output = endings.tokens_used(
            attempt, self.failover, status, self.input_tokens, ticket.tokens
        )
        if self.is_admitted:
            if status != 200 or attempt is None:
                self.tries.leave(attempt.link.replica if attempt else None, now)
            traffic.scheduler.release(ticket, used_output)
            self.tenant.release(ticket.caller[1])
            if self.tenant.is_limited:
                settlement.charge(self, status, used_input + used_output, now)
        if not self.api.counts_only:
            if self.lane is not None and now - self.arrived_s > self.lane.observed_deadline_s:
                self.lane.observe_duration(now - self.arrived_s, ticket.observed)
            traffic.record(
                settlement.record(self, status, reason, attempt, used_input, used_output, now)
            )
        if traffic.scheduler.waiting:
            traffic.dispatch()
