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
from msgspec.structs import replace

from backstay.gateway import endings, resume
from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.gateway.call import Call
from backstay.gateway.reply import KEEP_ALIVE_S, Reply
from backstay.gateway.sizer import INLINE_BYTES
from backstay.gateway.tries import Tries
from backstay.policy.catalog import Model
from backstay.policy.failover import Failover
from backstay.policy.lanes import Lane
from backstay.policy.poison import PROBATION_S, QUARANTINE_S, STREAM_PROBATION_S
from backstay.policy.retry import SAME_REPLICA_PAUSE_S
from backstay.policy.sizing import Size
from backstay.policy.tenant import Tenant
from backstay.policy.ticket import Ticket
from backstay.records.request import AttemptRecord, RequestRecord, new_request_id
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
    _traffic: "Traffic"
    _reply: Reply
    _call: Call
    _api: Api
    _tenant: Tenant
    _ticket: Ticket
    _tries: Tries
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
    _failover: Failover | None = None
    _waiting: asyncio.Task[None] | asyncio.TimerHandle | None = None
    _timer: asyncio.TimerHandle | None = None

    # Size

    def start(self) -> None:
        traffic, data = self._traffic, self._call.body
        self._reply.caller.listener = self._ticket.owner = self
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
                self._tenant.check(ticket.caller[1], self._ticket.session, 0, [], monotonic())
            body = self._body = self._body or await traffic.sizer.read(ticket, api, self._call.body)
            model = await traffic.wait_for_model(self._tenant, body.model, ticket.observed)
            size = None if api.counts_only else traffic.sizes.rough(body, model)
            size = size or await traffic.sizer.count(ticket, api, body, model)
            self._waiting = None
            if api.counts_only:
                self._settle(200, "")
                counted = traffic.describe_size(api, body, model, size)
                self._reply.caller.reply(200, http.JSON, counted)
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
        if traffic.quarantine.entries:
            self._check_quarantine(now)
        traffic.sizes.place(ticket, body, model, size)
        lane = self._lane = traffic.scheduler.lanes[ticket.lane]
        tenant.admit(ticket.caller[1], self._ticket.session, size.tokens, ticket.observed, now)
        self._admitted = True
        if self._api.output_fields:
            ticket.slots = body.prompts * body.choices
            if traffic.sizes.caps_output:
                self._cap_output(body, model, size)
        self._deadline_s = self._arrived_s + lane.deadline_s
        if self._deadline_s - now < traffic.horizon_s:
            self._arm_deadline(now)
        self._queue(now)

    def _check_quarantine(self, now: float) -> None:
        if left_s := self._traffic.quarantine.left_s(self._tenant.name, self._call.body, now):
            raise endings.quarantined(left_s)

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
        api, link, tries = self._api, traffic.fleet.links[ticket.replica], self._tries
        if tries.failure is not None and tries.failure[0] is not ticket.replica:
            tries.leave(None, now)
        if (failover := self._failover) is not None and failover.first_failure:
            body = failover.next_body(link.engine)
            failover.resumes += 1
            self._reply.comment(b"resumed, " + link.header.rstrip(), now)
        payload = traffic.outbound.build(self._call, body, self._model)
        head, answer = (
            link.pool.head(api.path, payload, self._call.passed_on),
            Answer(api, ticket.slots),
        )
        attempt = Attempt(self, api, link, answer, head, payload, self._model, ticket.tokens, now)
        self._attempt = attempt
        link.attempts.add(attempt)
        attempt.start(now)
        if ticket.is_suspect:
            probation_s = STREAM_PROBATION_S if body.stream else PROBATION_S
            self._waiting = asyncio.get_running_loop().call_later(probation_s, self._acquit)

    def could_move(self) -> bool:
        """Whether another replica could take it, from the one that it is on."""
        own, failover = self._ticket.replica, self._failover
        has_begun = failover is not None and failover.transcript.has_begun
        return own is not None and any(
            other is not own and (other.version == own.version or not has_begun)
            for other in self._traffic.scheduler.able(replace(self._ticket, avoid=()), monotonic())
        )

    def _acquit(self) -> None:
        self._traffic.scheduler.acquit(self._ticket)
        self._traffic.dispatch()

    def conclude(self, attempt: Attempt, verdict: Verdict) -> None:
        """An attempt has ended. Its verdict decides the blame, the retry and the reply."""
        link, now = attempt.link, monotonic()
        self._attempt = None
        link.attempts.remove(attempt)
        self._tries.records.append(AttemptRecord(link.replica.name, verdict))
        if verdict is _OK:
            link.heard_s = link.answered_s[self._model] = now
            if link.tap is not None:
                link.tap(attempt)
            self._tries.failure = None
            link.replica.breaker.succeed(self._ticket)
            if self._failover is not None or self._reply.has_begun:
                self._finish_stream(attempt)
            else:
                self._settle(200, "", attempt)
                self._reply.deliver(attempt)
        elif verdict not in (Verdict.CANCELLED, Verdict.EXPIRED):
            self._traffic.note_trouble(link, verdict, now)
            self._tries.note_failure(attempt, verdict, bool(self._body and self._body.stream), now)
            if not self._retry(attempt, verdict, now):
                self._give_up(attempt, verdict)

    def _retry(self, attempt: Attempt, verdict: Verdict, now: float) -> bool:
        """On another replica if there is one, and otherwise on the same one after a pause."""
        traffic, ticket, failover = self._traffic, self._ticket, self._failover
        if failover is not None:
            failover.transcript.drop_held()
        if failover is not None and failover.transcript.has_begun:
            if not resume.plan(traffic, failover, ticket, attempt, verdict, now):
                return False
            # Another plan follows a refused one, and that is nobody's failure.
            verdict = Verdict.MOVED if verdict is Verdict.REJECTED else verdict
        elif attempt.flowing:
            return False
        replica = attempt.link.replica
        elsewhere = self._tries.plan(replica, verdict, traffic.scheduler, traffic.retries, now)
        if elsewhere is None:
            return False
        if self._waiting is not None:
            self._waiting.cancel()
        traffic.scheduler.release(ticket)
        ticket.is_suspect |= self._tries.is_suspect
        ticket.tokens = self._input_tokens + (failover.sent_tokens if failover else 0)
        if elsewhere and not (self._tries.may_be_poison or (failover and failover.needs_count)):
            self._requeue()
        else:
            self._waiting = asyncio.create_task(self._retry_later(pause=not elsewhere))
            traffic.dispatch()
        return True

    async def _retry_later(self, *, pause: bool) -> None:
        traffic, failover, body, crashes = (
            self._traffic,
            self._failover,
            self._body,
            self._tries.crashes,
        )
        if (
            self._tries.may_be_poison
            and crashes
            and await crashes.convict(traffic.fleet.links.values())
        ):
            traffic.quarantine.add(self._tenant.name, self._call.body, monotonic())
            self.refuse(endings.quarantined(QUARANTINE_S))
            return
        if pause:
            await asyncio.sleep(SAME_REPLICA_PAUSE_S)
        if failover is not None and failover.needs_count and body is not None:
            await resume.count_sent(self._traffic, failover, self._ticket, self._api, body)
        if failover is not None and failover.is_spent:
            self._settle(200, "")
            self._reply.caller.end(failover.closing("length", self._input_tokens))
        else:
            self._requeue()

    def _requeue(self) -> None:
        traffic, ticket, now = self._traffic, self._ticket, monotonic()
        self._waiting = None
        traffic.scheduler.resubmit(ticket, now)
        traffic.dispatch()
        # Half an answer is worth waiting for a replica to come back, and the sweep bounds that.
        if not (ticket.replica or self._reply.has_begun or traffic.scheduler.able(ticket, now)):
            self.strand()

    # Relay

    def transcript(self) -> Transcript:
        if self._failover is None:
            assert self._body is not None
            self._failover = resume.new_failover(
                self._traffic, self._tenant.name, self._api, self._body
            )
        if self._attempt is not None and self._body is not None:
            self._attempt.has_tools = self._body.has_tools
        return self._failover.transcript

    def note_first_token(self, attempt: Attempt) -> None:
        waited_s = monotonic() - attempt.began_s
        attempt.link.stall_rule.note_first_token(attempt.prompt_tokens, waited_s)

    def relay(self, attempt: Attempt, data: bytes) -> None:
        self._reply.relay(attempt, data)
        if not attempt.flowing:
            attempt.flowing, now = True, monotonic()
            self._first_token_s = self._first_token_s or now
            if self._ticket.slots == 1:
                attempt.write_chunk = self._reply.caller.chunk_writer()
            if self._reply.caller.paused:
                attempt.pause(True)
            self._note_tokens(attempt, now)

    def caller_paused(self, paused: bool) -> None:
        if self._attempt is not None:
            self._attempt.pause(paused)

    def tick(self, now: float) -> None:
        """At least once a second. A timer for each request would cost more than these visits."""
        if self._ticket.owner is None:  # it ended during this sweep
            return
        if self._deadline_s - now < self._traffic.horizon_s:
            self._arm_deadline(now)
        attempt, body, reply = self._attempt, self._body, self._reply
        if body is None:
            return
        if (
            self._ticket.is_suspect
            and (crashes := self._tries.crashes)
            and crashes.were_harmless(now)
        ):
            self._acquit()
        if body.stream or self._failover is not None:
            if attempt is not None and attempt.tokens > attempt.noted_tokens:
                self._note_tokens(attempt, now)
            is_silent = now - (reply.sent_s or self._arrived_s) >= KEEP_ALIVE_S
            if is_silent and (attempt is None or attempt.is_stream or not attempt.status):
                reply.comment(b"waiting", now)
        elif attempt is not None and self._api.output_fields:
            output = min((now - attempt.began_s) * PLAIN_TOKENS_PER_S, body.max_tokens or math.inf)
            tokens = self._input_tokens + int(output) * self._ticket.slots
            self._traffic.scheduler.grow(self._ticket, tokens - self._ticket.tokens)

    def _note_tokens(self, attempt: Attempt, now: float) -> None:
        ticket, link = self._ticket, attempt.link
        self._traffic.scheduler.grow(ticket, attempt.tokens - attempt.noted_tokens)
        attempt.noted_tokens = attempt.tokens
        self._progress_s = link.heard_s = link.answered_s[self._model] = now
        if self._failover is not None and self._failover.transcript.compact():
            self._reply.sent_s = now
        if ticket.is_suspect:
            self._acquit()
        # One long answer that is plainly flowing must not keep a breaker half open.
        breaker = link.replica.breaker
        if breaker.is_probe(ticket) and now - attempt.began_s >= breaker.cooldown_s:
            breaker.succeed(ticket)

    # Settle

    def _finish_stream(self, attempt: Attempt) -> None:
        failover = self._failover
        if self._reply.has_begun and not (attempt.is_stream or attempt.flowing):
            attempt.reason = "it answered a stream with a plain reply"
            self._give_up(attempt, Verdict.FAILED)
            return
        if failover is not None and failover.transcript.seam and failover.transcript.seam.stopped:
            attempt.held = failover.closing("stop", self._input_tokens)
        self._settle(200, "", attempt)
        self._reply.deliver(attempt)

    def _give_up(self, attempt: Attempt, verdict: Verdict) -> None:
        if not self._reply.has_begun and endings.passes_through(verdict, attempt.status):
            self._settle(attempt.status, endings.ENGINE_REASONS[verdict], attempt)
            self._reply.deliver(attempt)
        elif self._failover is not None and self._failover.first_failure:
            self._end_with(endings.broke_off(self._failover, attempt), attempt)
        else:
            self._end_with(endings.failed(attempt, verdict, len(self._tries.records)), attempt)

    def strand(self) -> None:
        """No replica is left that could serve it."""
        if self._failover is not None and self._failover.first_failure:
            self.refuse(endings.broke_off(self._failover, None))
        else:
            self.refuse(endings.stranded(self._model, self._tries.records))

    def refuse(self, refusal: Refusal, verdict: Verdict = Verdict.CANCELLED) -> None:
        """End the request from outside, in whatever phase it is."""
        attempt = self._attempt
        if attempt is not None:
            attempt.stop(verdict)
        self._end_with(refusal, attempt)

    def _end_with(self, refusal: Refusal, attempt: Attempt | None) -> None:
        self._settle(refusal.status, refusal.code, attempt)
        self._reply.refuse(refusal)

    def caller_left(self) -> None:
        attempt = self._attempt
        if attempt is not None:
            attempt.stop(Verdict.CANCELLED)
        silence_s = monotonic() - (self._progress_s or self._arrived_s)
        self._settle(endings.LEFT, endings.why_left(silence_s), attempt)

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
        self._reply.caller.listener = ticket.owner = None
        if self._waiting is not None:
            self._waiting.cancel()
        if self._timer is not None:
            self._timer.cancel()
        used_input, used_output = endings.tokens_used(
            attempt, self._failover, status, self._input_tokens, ticket.tokens
        )
        if self._admitted:
            if status != 200 or attempt is None:
                self._tries.leave(attempt.link.replica if attempt else None, now)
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
            tenant.refund_turn(user, self._ticket.session)
            if status in (429, 503) or (not self._tries.records and status == 400):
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
        failover, first_token_s = self._failover, None
        if failover is not None and failover.transcript.has_begun:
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
            200 if self._reply.has_begun else status,
            endings.outcome(status, reason),
            reason,
            self._queue_s,
            first_token_s,
            now - self._arrived_s,
            used_input or self._input_tokens,
            used_output,
            self._tries.records,
            self._ticket.observed,
            failover.resumes if failover else 0,
            failover is not None and bool(failover.transcript.unsaveable),
        )
