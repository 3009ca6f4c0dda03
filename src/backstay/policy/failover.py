"""How a stream that has begun is finished by another attempt: continued, or else replayed."""

from collections.abc import Collection

from backstay.policy.replica import Replica
from backstay.wire.apis import CHAT, COMPLETIONS, Api
from backstay.wire.body import Body, cap_output, read_body
from backstay.wire.continuation import (
    can_continue,
    continuation,
    continuation_by_ids,
    continuing_engines,
    may_continue,
    option,
    prompt_ids,
    stop_strings,
)
from backstay.wire.transcript import Hold, Transcript

_DEFAULT_COMPLETION_TOKENS = {"vllm": 16, "sglang": 16}
_SHORT_CHAT = b'{"messages":[{"role":"user","content":"Hi"}]}'


class Failover:
    """One streamed request's transcript, and the plan for its next attempt."""

    def __init__(self, api: Api, body: Body, hold: Hold, most_bytes: int) -> None:
        self._api = api
        self._body = body
        is_unsafe = hold == "unsafe" and not can_continue(api, body)
        self.transcript = Transcript(api, hold, most_bytes, is_unsafe=is_unsafe)
        self.resumes = 0
        self.first_failure = ""  # which a later refusal must not hide
        self.version: str | None = None  # of the replica, when it began the answer
        self.engine: str | None = None  # that began the answer
        self.waits_until_s = 0.0  # for a replica that is full or restarting
        self.continues = False
        self.sent_tokens = 0  # at the last seam
        self.engines: tuple[str, ...] | None = None  # those that can continue it, if not all
        self.prompt_ids: list[int] | None = None  # if it goes on from token ids
        self.sent_ids: list[int] = []
        self._may_continue = True
        self._tries_reasoning = False
        self._asked: str | None = None  # the last attempt's engine
        self._keeps_reasoning_open: str | None = None  # an engine that has shown so

    def note_break(self, replica: Replica, engine: str | None, reason: str) -> bool:
        """An attempt failed after the caller had some of the answer. False if nothing can help."""
        self.transcript.compact()
        if not self.first_failure:
            self.first_failure = f"replica {replica.name!r}: {reason.rstrip('.')}"
            self.engine = engine
            self._may_continue = may_continue(self._api, self._body)
            self.engines = continuing_engines(self._api, self._body)
            if self._api is COMPLETIONS:
                ids = self.transcript.ids
                self.prompt_ids = ids.prompt.tolist() if ids else prompt_ids(self._body)
                if "max_tokens" not in self._body.fields:
                    self._assume_max_tokens(_DEFAULT_COMPLETION_TOKENS.get(engine or ""))
        self.sent_tokens = self.transcript.tokens
        return not self.transcript.unsaveable

    def note_refusal(self) -> bool:
        """The engine refused the plan, or gave another answer. False if it was the last plan."""
        if not self.continues:
            return False
        seam, was_trial = self.transcript.seam, self._tries_reasoning
        # Text at once may mean that the reasoning was over, or that the template closed it. A
        # trial from the middle of the reasoning tells which.
        is_in_doubt = seam is not None and seam.is_about_reasoning
        self._tries_reasoning = is_in_doubt and not (was_trial or self._keeps_reasoning_open)
        if was_trial and seam is not None and seam.began_with == "reasoning":
            self._keeps_reasoning_open = self._asked
        elif not self._tries_reasoning:
            self._may_continue = False
        return True

    def choose(self, has_continuing_engine: bool) -> None:
        self.continues = self._may_continue and (has_continuing_engine or self.engines is None)

    def suits(self, engine: str | None) -> bool:
        return not self.continues or self.engines is None or engine in self.engines

    @property
    def needs_count(self) -> bool:
        """An event is not always one token, which matters to `max_tokens` and to usage."""
        return self.continues and bool(
            self._body.max_tokens or self._wants_usage or self.prompt_ids
        )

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
        if self.prompt_ids is not None:
            return continuation_by_ids(body, self.prompt_ids + self.sent_ids, self.sent_tokens)
        if self._api is not COMPLETIONS:
            last, self._asked = text or reasoning, engine
            seam.whitespace = last[len(last.rstrip()) :]
            seam.goes_on_with = "content" if text else "reasoning"
            seam.may_end_reasoning = not text and engine == self._keeps_reasoning_open
            seam.is_trial = self._tries_reasoning
        if seam.is_trial:
            half = reasoning.strip()[: len(reasoning.strip()) // 2 + 1].rstrip()
            return continuation(self._api, body, engine, half, "", 0)
        return self._continuation(self._api, body, engine)

    def bodies_to_count(self, engines: Collection[str | None]) -> tuple[Api, Body, Body]:
        """Two prompts that differ by what was sent. Only a chat or a completion counts exactly."""
        api, body = self._api, self._body
        if api.shape != "openai":
            api, body = CHAT, read_body(CHAT, _SHORT_CHAT, 0)
        # Any of `engines` may count, and SGLang would leave out reasoning in the others' form.
        engine = "sglang" if "sglang" in engines else self.engine
        return api, body, self._continuation(api, body, engine)

    def closing(self, reason: str, input_tokens: int) -> bytes:
        seam = self.transcript.seam
        stop = seam.stopped if seam is not None and reason == "stop" else None
        tokens = input_tokens, self.sent_tokens
        return self.transcript.closing(stop, tokens, with_usage=self._wants_usage)

    def _continuation(self, api: Api, body: Body, engine: str | None) -> Body:
        reasoning, text = self.transcript.text("reasoning"), self.transcript.text("content")
        if api is not COMPLETIONS:
            reasoning, text = (reasoning, text.rstrip()) if text else (reasoning.rstrip(), "")
        return continuation(api, body, engine, reasoning, text, self.sent_tokens)

    @property
    def _wants_usage(self) -> bool:
        options = option(self._body, "stream_options")
        is_asked = isinstance(options, dict) and bool(options.get("include_usage"))
        return is_asked or self._api.shape != "openai"

    def _assume_max_tokens(self, tokens: int | None) -> None:
        """The first engine's default must not start again with each attempt."""
        if tokens and self._body.max_tokens is None:
            cap_output(self._api, self._body, tokens)
