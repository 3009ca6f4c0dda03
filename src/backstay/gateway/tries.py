"""One request's attempts so far: who is to blame, and where the next may go."""

from msgspec import Struct
from msgspec.structs import replace

from backstay.gateway.attempt import Attempt
from backstay.gateway.crashes import Crashes
from backstay.policy.breaker import EVERYBODY
from backstay.policy.poison import PROBATION_S
from backstay.policy.replica import Replica
from backstay.policy.retry import RetryPolicy
from backstay.policy.scheduler import Scheduler
from backstay.policy.ticket import Ticket
from backstay.records.request import AttemptRecord
from backstay.records.verdict import FAILURES, Verdict

_SOON_S = 5.0
_UNREAD = (Verdict.UNREACHABLE, Verdict.BUSY, Verdict.MISSING, Verdict.REJECTED)
_GONE = (Verdict.BROKEN, Verdict.UNREACHABLE, Verdict.STALLED, Verdict.MOVED)


class Tries(Struct, eq=False):
    _ticket: Ticket
    records: list[AttemptRecord] = []
    _fruitless: int = 0  # in a row, with nothing delivered
    failure: tuple[Replica, Verdict] | None = None  # not yet told to its breaker
    crashes: Crashes | None = None
    is_suspect: bool = False  # in the last attempt's loss
    has_details: bool = False  # its records give times and tokens
    version: str = ""  # of the last replica in those

    @property
    def may_be_poison(self) -> bool:
        return self.is_suspect and self.crashes is not None and self.crashes.may_convict

    def note_end(self, attempt: Attempt, verdict: Verdict, arrived_s: float, now: float) -> None:
        """Record an attempt that is not the only one, or did not go well."""
        replica, answer = attempt.link.replica, attempt.answer
        self.has_details, self.version = True, replica.version or ""
        was_read = verdict not in _UNREAD or attempt.tokens > 0
        self.records.append(
            AttemptRecord(
                replica.name,
                verdict,
                attempt.began_s - arrived_s,
                now - attempt.began_s,
                answer.input_tokens or attempt.prompt_tokens * was_read,
                answer.output_tokens or attempt.tokens,
            )
        )

    def note_failure(self, attempt: Attempt, verdict: Verdict, is_stream: bool, now: float) -> None:
        replica = attempt.link.replica
        self.is_suspect = Crashes.suspects(attempt, is_stream, now)
        if self.is_suspect:
            self.crashes = self.crashes or Crashes()
            self.crashes.note(attempt, is_stream, now)
        # A long answer may outlive every replica that it has been on. But one that engines crash
        # soon after taking up may be the cause, and gets no more attempts than any other.
        if attempt.flowing and not (attempt.was_lost and now - attempt.began_s < _SOON_S):
            self._fruitless, self._ticket.avoid = 0, ()
        # A plain or held answer delivers nothing until its end, and a rolling restart may chase it.
        was_at_work = attempt.tokens or (not is_stream and now - attempt.began_s >= PROBATION_S)
        if was_at_work and attempt.answer.was_aborted:
            self._fruitless, self._ticket.avoid = 0, ()
        self._fruitless += verdict is not Verdict.MOVED
        if verdict in FAILURES:
            self.failure = replica, verdict

    def plan(
        self,
        replica: Replica,
        verdict: Verdict,
        scheduler: Scheduler,
        policy: RetryPolicy,
        now: float,
    ) -> bool | None:
        """Whether the next attempt goes to another replica, or None if there is to be none."""
        ticket = self._ticket
        elsewhere = bool(scheduler.able(replace(ticket, avoid=(*ticket.avoid, replica)), now))
        if not elsewhere and ticket.avoid and verdict in _GONE:
            ticket.avoid = ()  # one that failed it once is better than one that is gone
            elsewhere = bool(scheduler.able(replace(ticket, avoid=(replica,)), now))
        again = verdict is not Verdict.MISSING and not replica.breaker.is_probe(ticket)
        # A replica that is still there is worth another try before a session changes version.
        if again and verdict not in _GONE and self._fruitless + 1 < policy.attempts:
            away = replace(ticket, avoid=(*ticket.avoid, replica))
            elsewhere = elsewhere and scheduler.keeps_version(away, now)
        if not (elsewhere or again):
            return None
        if not policy.allows(verdict, self._fruitless, len(self.records), now):
            return None
        if elsewhere:
            self.leave(replica, now)
            ticket.avoid += (replica,)
        return elsewhere

    def start_afresh(self) -> None:
        """For another model, whose replicas it has not failed on."""
        self._fruitless, self._ticket.avoid = 0, ()

    def leave(self, replica: Replica | None, now: float) -> None:
        """A request counts against a replica's breaker once, when it leaves that replica."""
        if self.failure is not None:
            failed, verdict = self.failure
            is_surely_the_replica = verdict in (Verdict.UNREACHABLE, Verdict.STALLED)
            culprit = EVERYBODY if is_surely_the_replica else self._ticket.caller
            failed.breaker.fail(self._ticket, culprit, now)
            self.failure = None
        if replica is not None:
            replica.breaker.leave(self._ticket)
