"""One caller: it sends its request, may pause or leave, and judges each read as it comes."""

import asyncio

from tests.simulation.answers import Hearing
from tests.simulation.plan import key_of
from tests.support.gateway import CHAT

# The keep-alive comment comes after 15 s, noticed by a sweep at each end.
_LONGEST_SILENCE_S = 17.5


class Caller:
    def __init__(self, world, ask):
        self.ask, self._world, self._now = ask, world, world.lab.now
        config, settings = world.config, world.plan.engines["a"]
        self.hearing = Hearing(ask, settings, world.writings, config["limits"]["max_output_tokens"])
        self.lane = config["lanes"][0 if ask.size == "short" else -1]["name"]
        self.sent_s = self._heard_s = self._now()
        self.ended_s = None
        self.reached = []  # the replicas that have had it
        self.fit_at_first = world.fit_replicas()
        headers = {"authorization": f"Bearer {key_of(ask.tenant)}"}
        headers |= {"x-backstay-user": ask.user} if ask.user else {}
        self.reply = world.gateway.post(CHAT, ask.body(), headers)
        self.reply.on_change = self._on_change
        self.end = self.reply.connection.transport
        self.end.read_bytes = ask.read_bytes
        self.is_slow = bool(ask.read_bytes or ask.pauses_s is not None)

    def __str__(self):
        reply = self.reply
        return f"{self.ask}\n  got {reply.status_code} {reply.ending}: {self.hearing.heard}"

    @property
    def is_delivered(self):
        return self.reply.ending in ("whole", "lost") or not self.end.peer.unread_bytes

    @property
    def is_there(self):
        """As far as the gateway can know."""
        return self.reply.ending in (None, "cancelled") and not self.end.peer.is_closing()

    async def behave(self):
        ask, reply = self.ask, self.reply
        if ask.pauses_s is not None:
            await asyncio.sleep(ask.pauses_s)
            if reply.ending is None:
                self.end.pause_reading()
                await asyncio.sleep(ask.pause_s)
                self.end.resume_reading()
        if ask.leaves_s is not None:
            await asyncio.sleep(ask.leaves_s)
            await self._world.lab.until(lambda: self.is_delivered)
            reply.cancel()
        await reply

    def _on_change(self, reply):
        try:
            self._read(reply)
        except Exception as error:  # raised here, it would only be logged by the loop
            self._world.fail(f"{error}\n  {self}")

    def _read(self, reply):
        silence_s, self._heard_s = self._now() - self._heard_s, self._now()
        if self.ask.fields["stream"] and not self.is_slow:
            assert silence_s < _LONGEST_SILENCE_S, f"silence: no byte for {silence_s:.1f} s"
        if reply.headers.get("content-type", "").startswith("text/event-stream"):
            self.hearing.read_stream(reply.body)
        elif reply.ending == "whole":
            self.hearing.read_plain(reply.json())
            assert (reply.status_code == 200) == self.hearing.is_done, "silence: a wrong status"
        if reply.ending is not None:
            self.ended_s = self._now()
        if reply.ending == "whole":
            self.hearing.check_ending(reply.body)
        elif reply.ending == "lost":
            patience_s = self._world.config["limits"]["slow_reader_timeout"]
            was_stuck = self.ask.pauses_s is not None and self.ask.pause_s >= patience_s
            assert was_stuck, "silence: its connection was dropped"
