"""Checks that a reply is the whole answer to its own request, and nothing else."""

import msgspec

from benchmarks.cost import workload


class BadReply(Exception):
    """The message says what was wrong."""


class _Text(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Text | None = None
    delta: _Text | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Reply(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


_decoder = msgspec.json.Decoder(_Reply)


def _parse(data: bytes) -> _Reply:
    try:
        reply = _decoder.decode(data)
    except msgspec.DecodeError:
        raise BadReply(f"not a chat reply: {data[:120]!r}") from None
    if reply.error is not None:
        raise BadReply(f"an error: {data[:200]!r}")
    return reply


def _expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise BadReply(f"{what} was {got!r:.80}, not {wanted!r:.80}")


class PlainCheck:
    def __init__(self, ticket: int, prompt_tokens: int) -> None:
        self._ticket, self._prompt_tokens = ticket, prompt_tokens
        self._body = b""

    def feed(self, data: bytes) -> None:
        self._body += data

    def finish(self) -> None:
        reply = _parse(self._body)
        _expect("the number of choices", len(reply.choices), 1)
        choice = reply.choices[0]
        _expect("the answer", choice.message, _Text(workload.answer(self._ticket)))
        _expect("the finish reason", choice.finish_reason, "stop")
        # The replica counts the prompt that reached it, so this checks the upload too.
        _expect("the usage", reply.usage, _Usage(self._prompt_tokens, workload.ANSWER_TOKENS))


class StreamCheck:
    """Counts a ticket's tokens in `tokens_read` as each is found to be the next one."""

    def __init__(self, ticket: int, prompt_tokens: int, tokens_read: dict[int, int]) -> None:
        self._ticket, self._prompt_tokens, self._tokens_read = ticket, prompt_tokens, tokens_read
        self._tokens = 0
        self._rest = b""
        self._finish_reason: str | None = None
        self._usage: _Usage | None = None
        self._done = False

    def feed(self, data: bytes) -> None:
        *events, self._rest = (self._rest + data).split(b"\n\n")
        for event in events:
            if not event.startswith(b":"):
                self._take(event)

    def _take(self, event: bytes) -> None:
        if self._done or not event.startswith(b"data: "):
            raise BadReply(f"a stray event: {event[:120]!r}")
        if event == b"data: [DONE]":
            self._done = True
            return
        reply = _parse(event[6:])
        self._usage = reply.usage or self._usage
        for choice in reply.choices:
            if choice.delta and choice.delta.content:
                _expect("the finish reason before a token", self._finish_reason, None)
                _expect("a token", choice.delta.content, workload.token(self._ticket, self._tokens))
                self._tokens_read[self._ticket] = self._tokens = self._tokens + 1
            self._finish_reason = choice.finish_reason or self._finish_reason

    def finish(self) -> None:
        _expect("the finish reason", self._finish_reason, "stop")
        # The replica counts the tokens that it sent, so none can go missing at the end.
        _expect("the usage", self._usage, _Usage(self._prompt_tokens, self._tokens))
        if not self._done or self._rest:
            raise BadReply("the stream did not end with [DONE]")
