"""How a stream that has begun is finished by another attempt: continued, or else replayed."""

from backstay.policy.replica import Replica
from backstay.wire.apis import CHAT, COMPLETIONS, Api
from backstay.wire.body import Body, cap_output
from backstay.wire.continuation import can_continue, continuation, option, stop_strings
from backstay.wire.transcript import Hold, Transcript

_DEFAULT_COMPLETION_TOKENS = {"vllm": 16, "sglang": 16}


class Failover:
    """One streamed request's transcript, and the plan for its next attempt."""

    def __init__(self, api: Api, body: Body, hold: Hold, most_bytes: int) -> None:
        self._api = api
        self._body = body
        is_unsafe = hold == "unsafe" and not can_continue(api, body)
        self.transcript = Transcript(api, hold, most_bytes, is_unsafe=is_unsafe)
        self.resumes = 0
        self.first_failure = ""  # which a later refusal must not hide
        self.version: str | None = None
        self.engine: str | None = None  # that began the answer
        self.continues = False
        self.sent_tokens = 0  # at the last seam
        self._may_continue = True

    def note_break(self, replica: Replica, engine: str | None, reason: str) -> bool:
        """An attempt failed after the caller had some of the answer. False if nothing can help."""
        self.transcript.compact()
        if not self.first_failure:
            self.first_failure = f"replica {replica.name!r}: {reason.rstrip('.')}"
            self.version, self.engine = replica.version, engine
            self._may_continue = can_continue(self._api, self._body)
            if self._api is COMPLETIONS and "max_tokens" not in self._body.fields:
                self._assume_max_tokens(_DEFAULT_COMPLETION_TOKENS.get(engine or ""))
        self.sent_tokens = self.transcript.tokens
        return not self.transcript.unsaveable

    def note_refusal(self) -> bool:
        """The engine refused the plan, or gave another answer. False if it was the last plan."""
        had_another, self._may_continue = self.continues, False
        return had_another

    def choose(self, has_continuing_engine: bool) -> None:
        self.continues = self._may_continue and (has_continuing_engine or self._api is not CHAT)

    @property
    def needs_continuing_engine(self) -> bool:
        return self.continues and self._api is CHAT

    @property
    def needs_count(self) -> bool:
        """An event is not always one token, which matters to `max_tokens` and to usage."""
        return self.continues and bool(self._body.max_tokens or self._wants_usage)

    @property
    def is_spent(self) -> bool:
        """Whether the caller has all the tokens it asked for, and lacks only the finish."""
        return self.continues and self.sent_tokens >= (self._body.max_tokens or 2**62)

    def next_body(self, engine: str | None) -> Body:
        """What to ask `engine` for. This also prepares the seam for its answer."""
        transcript, body = self.transcript, self._body
        seam = transcript.new_seam(replay=not self.continues)
        if not self.continues:
            return body
        reasoning, text = transcript.text("reasoning"), transcript.text("content")
        seam.earlier_tokens, seam.stops = self.sent_tokens, stop_strings(body)
        if longest := max(map(len, seam.stops), default=0):
            seam.tail = text[-longest:]
        if self._api is CHAT:
            last = text or reasoning
            seam.whitespace = last[len(last.rstrip()) :]
            seam.goes_on_with = "content" if text else "reasoning"
            reasoning, text = (reasoning, text.rstrip()) if text else (reasoning.rstrip(), "")
        return continuation(self._api, body, engine, reasoning, text, self.sent_tokens)

    def closing(self, reason: str, input_tokens: int) -> bytes:
        tokens = self.sent_tokens
        usage = {"prompt_tokens": input_tokens, "completion_tokens": tokens}
        usage["total_tokens"] = input_tokens + tokens
        return self.transcript.closing(reason, usage if self._wants_usage else None)

    @property
    def _wants_usage(self) -> bool:
        options = option(self._body, "stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    def _assume_max_tokens(self, tokens: int | None) -> None:
        """The first engine's default must not start again with each attempt."""
        if tokens and self._body.max_tokens is None:
            cap_output(self._api, self._body, tokens)
