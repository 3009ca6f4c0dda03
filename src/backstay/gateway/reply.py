"""The caller's side of one request: one head, then one body or one stream, whoever answers."""

from msgspec import Struct

from backstay.gateway.attempt import Attempt
from backstay.gateway.caller import Caller
from backstay.wire import http
from backstay.wire.apis import Api
from backstay.wire.refusal import Refusal
from backstay.wire.transcript import Transcript

# Proxies commonly cut a connection after 60 s of silence.
KEEP_ALIVE_S = 15.0


class Reply(Struct, eq=False):
    caller: Caller
    _api: Api
    _observed: list[str]
    has_begun: bool = False
    _is_stream: bool = False
    _transcript: Transcript | None = None
    sent_s: float = 0.0

    def relay(self, attempt: Attempt, data: bytes) -> None:
        self._transcript = attempt.transcript
        if self.has_begun:
            self.caller.write(data)
        else:
            self.has_begun, self._is_stream = True, attempt.is_stream
            self.caller.begin(200, attempt.headers + self._labels(attempt), data)

    def comment(self, text: bytes, now: float) -> None:
        """From the first comment on, a failure can only be an error event."""
        self.sent_s = now
        if self.has_begun:
            self.caller.write(b": %b\n\n" % text)
        else:
            self.has_begun = self._is_stream = True
            self.caller.begin(200, http.EVENT_STREAM, b": %b\n\n" % text)

    def deliver(self, attempt: Attempt) -> None:
        if self.has_begun:
            self.caller.end(attempt.held)
        else:
            self.caller.reply(attempt.status, attempt.headers + self._labels(attempt), attempt.held)

    def refuse(self, refusal: Refusal) -> None:
        if not self.has_begun:
            headers = http.refusal_headers(refusal)
            self.caller.reply(refusal.status, headers, self._api.error_body(refusal))
        elif self._is_stream:
            blocks = self._transcript.blocks if self._transcript else None
            self.caller.end(self._api.error_event(refusal, blocks.sequence_number if blocks else 0))
        else:
            self.caller.abort()  # half a JSON body has no way to carry an error

    def _labels(self, attempt: Attempt) -> bytes:
        if self._observed:
            observed = http.header("x-backstay-observed", ", ".join(self._observed))
            return attempt.link.header + observed
        return attempt.link.header
