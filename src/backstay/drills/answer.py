"""One call to the gateway, and what its caller saw."""

import asyncio

import msgspec

from backstay.gateway.upstream import Pool
from backstay.sim.replay_answer import dig

PAUSE_S = 0.35  # between tokens. A healthy simulated replica takes 0.02 s, or 0.13 s in a prefill
_CHAT = b"/v1/chat/completions"
_TOKEN_FIELDS = ("content", "reasoning", "reasoning_content")
_MOST_BYTES = 2**20


class Answer:
    """Times are the loop's."""

    def __init__(self, kind: object, pause_s: float = PAUSE_S) -> None:
        self._pause_s = pause_s
        self.kind = kind  # answers of one kind have the same text
        self._loop = asyncio.get_running_loop()
        self._done = asyncio.Event()
        self._pending = b""
        self.sent_s = self._loop.time()
        self.first_token_s: float | None = None
        self.last_token_s = self.sent_s
        self.paused_until_s: float | None = None  # the end of its last pause
        self.ended_s: float | None = None
        self.status = 0
        self.code = ""  # the error's
        self.text = ""
        self.is_finished = self.is_fallback = self.has_retry_after = False

    @property
    def fault(self) -> str:
        """Why it is not a whole answer, or nothing if it is."""
        if self.ended_s is None:
            return "no end"
        if self.code or self.status != 200:
            return self.code or f"status {self.status}"
        if self.is_fallback:
            return "fallback"
        return "" if self.is_finished else "no finish"

    @property
    def wait_s(self) -> float:
        return (self.first_token_s or self.ended_s or self._loop.time()) - self.sent_s

    async def get(self, pool: Pool, headers: bytes, body: bytes, *, is_stream: bool) -> None:
        """It never retries."""
        self._is_stream = is_stream
        try:
            connection = await pool.connect()
        except OSError:
            self.on_lost("")
            return
        self._connection = connection
        try:
            connection.send(self, pool.head(_CHAT, body, headers), body)
            await self._done.wait()
        finally:
            connection.close()

    def on_data(self, data: bytes, complete: bool) -> None:
        connection = self._connection
        self.status = connection.status
        self._pending += data
        if len(self._pending) + len(self.text) > _MOST_BYTES:
            self.code = "unreadable"
            self._end()
            return
        if self._is_stream and self.status == 200:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    self._read(line.removeprefix(b"data: "))
                elif line.startswith(b":") and b"x-backstay-fallback" in line:
                    self.is_fallback = True
        elif complete:
            self._read(self._pending)
        if complete:
            self.is_fallback |= connection.header(b"x-backstay-fallback") is not None
            self.has_retry_after = connection.header(b"retry-after") is not None
            self._end()

    def on_lost(self, reason: str) -> None:
        self.code = "connection lost"
        self._end()

    def _read(self, data: bytes) -> None:
        try:
            event = msgspec.json.decode(data)
        except msgspec.DecodeError:
            self.code = "unreadable"
            return
        if error := dig(event, "error"):
            self.code = str(dig(error, "code") or "error")[:40]
        choice = dig(event, "choices", 0)
        texts = (dig(choice, "delta", name) for name in _TOKEN_FIELDS)
        if text := "".join(text for text in texts if isinstance(text, str)):
            now = self._loop.time()
            if self.first_token_s is None:
                self.first_token_s = now
            elif now - self.last_token_s > self._pause_s:
                self.paused_until_s = now
            self.last_token_s = now
            self.text += text
        self.is_finished |= dig(choice, "finish_reason") in ("stop", "length")

    def _end(self) -> None:
        self.ended_s = self._loop.time()
        self._done.set()
