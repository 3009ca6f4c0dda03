"""Takes out a replica that is much slower than its peers, and brings it back by probes."""

import asyncio
import math
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from backstay.gateway import events, recovery
from backstay.gateway.attempt import Attempt
from backstay.gateway.bugs import log_bug
from backstay.gateway.fleet import Link
from backstay.gateway.moves import safe_places
from backstay.gateway.paces import PaceReader
from backstay.gateway.probe import probe
from backstay.gateway.race import Race
from backstay.policy.ejection import SLOW, Standing
from backstay.policy.pace import Pace, expected_s, is_quicker_to_move
from backstay.policy.replica import Replica
from backstay.policy.retry import MOST_ATTEMPTS
from backstay.policy.sparing import UP, can_spare
from backstay.policy.stalls import is_warm
from backstay.records.verdict import Verdict
from backstay.wire.answers import Answer
from backstay.wire.apis import COMPLETIONS

if TYPE_CHECKING:
    from backstay.gateway.traffic import Traffic

_READ_EVERY_S = 0.9  # a little under the longest sweep
_MOST_PEERS = 8
_PROBE_TOKENS = 16
_PROBE_TIMEOUT_S = 30.0


class _Watch:
    def __init__(self, link: Link, now: float) -> None:
        self.link = link
        self.outages = link.outages
        self.reader = PaceReader(now)
        self.standing = Standing()
        self.probe: asyncio.Task[None] | None = None


class Ejections:
    def __init__(self, traffic: "Traffic") -> None:
        self._traffic = traffic
        self._watches: dict[Link, _Watch] = {}
        self._read_s = monotonic()

    def sweep(self, now: float) -> None:
        if now - self._read_s < _READ_EVERY_S:
            return
        self._read_s = now
        self._follow_fleet(now)
        fresh = {watch: watch.reader.read(link, now) for link, watch in self._watches.items()}
        for watch, paces in fresh.items():
            watch.standing.paces.extend(paces)
        for link in self._traffic.fleet.links.values():
            link.finished = None
        for watch, paces in fresh.items():
            self._judge(watch, paces)
            self._act(watch, now)

    def stop(self) -> None:
        for watch in list(self._watches.values()):
            self._forget(watch)

    def _follow_fleet(self, now: float) -> None:
        """What was known of a replica that has restarted, or left the config, no longer holds."""
        traffic = self._traffic
        links = set(traffic.fleet.links.values() if traffic.config.ejection.enabled else ())
        for link, watch in list(self._watches.items()):
            if link not in links or link.outages != watch.outages:
                self._forget(watch)
        for link in traffic.fleet.links.values():
            if link in links and link not in self._watches:
                self._watches[link] = _Watch(link, now)

    def _forget(self, watch: _Watch) -> None:
        del self._watches[watch.link]
        if watch.probe is not None:
            watch.probe.cancel()
        watch.link.replica.exclusions.pop(SLOW, None)
        watch.link.replica.capacity.hold_to(None)

    def _peers(self, watch: _Watch, model: str) -> list[_Watch]:
        own, served = watch.link.replica, self._traffic.scheduler.catalog.models.get(model)
        links = self._traffic.fleet.links
        like = (
            self._watches.get(links[replica])
            for replica in (served.replicas if served else ())
            if replica is not own
            and (replica.pool, replica.version) == (own.pool, own.version)
            and replica.state in UP
            and not replica.exclusions
        )
        return list(islice(filter(None, like), _MOST_PEERS))

    def _judge(self, watch: _Watch, paces: list[Pace]) -> None:
        for pace in paces:
            peers = (peer.standing.paces for peer in self._peers(watch, pace.model))
            if pace.is_sure and (peers_s := expected_s(pace, peers)):
                watch.standing.judge(pace, peers_s, self._traffic.config.ejection)
                return

    def _act(self, watch: _Watch, now: float) -> None:
        standing, replica, scheduler = watch.standing, watch.link.replica, self._traffic.scheduler
        config = self._traffic.config.ejection
        if standing.slow_pace is None:
            return
        peers = self._peers(watch, standing.slow_pace.model)
        slots = [(peer.link.replica.slots, _has_spare_room(peer.link.replica)) for peer in peers]
        standing.note_need(bool(scheduler.waiting) and not any(room for _, room in slots), now)
        if standing.is_out or standing.is_slow:
            is_spare = peers and not standing.is_needed(config, now)
            is_spare = is_spare and can_spare(replica, scheduler.replicas)
            if standing.is_out and not is_spare:
                standing.lend()
                self._let_in(watch, "is slow, but serves again, as the others are too few")
            elif is_spare and not standing.is_out:
                self._eject(watch, now)
        busiest = max((held for held, _ in slots), default=0)
        replica.capacity.hold_to(standing.most_slots(busiest, config, now))
        if standing.is_out:
            self._move_streams(watch, now)
            if now >= standing.probe_s and watch.probe is None:
                watch.probe = asyncio.create_task(self._probe(watch, standing.slow_pace, peers))

    def _eject(self, watch: _Watch, now: float) -> None:
        standing, replica = watch.standing, watch.link.replica
        standing.eject(self._traffic.config.ejection, now)
        reason = f"it makes tokens {standing.slowness:.1f} times slower than its peers"
        replica.exclusions[SLOW] = reason
        wait_s = standing.probe_s - now
        line = f"replica {replica.name!r} is ejected for at least {wait_s:.0f} s: {reason}"
        events.tell(events.event("ejection", replica.name, line, "warning"))

    def _let_in(self, watch: _Watch, news: str) -> None:
        watch.link.replica.exclusions.pop(SLOW, None)
        name = watch.link.replica.name
        events.tell(events.event("ejection", name, f"replica {name!r} {news}"))
        self._traffic.dispatch()

    def _move_streams(self, watch: _Watch, now: float) -> None:
        link = watch.link
        for attempt in list(link.attempts):
            if attempt in link.attempts and self._should_move(attempt, watch.standing, now):
                attempt.stop(Verdict.MOVED, link.replica.exclusions.get(SLOW, "it is slow"))

    @staticmethod
    def _should_move(attempt: Attempt, standing: Standing, now: float) -> bool:
        if isinstance(attempt.owner, Race) or standing.slow_pace is None:
            return False
        request = recovery.request_of(attempt)
        # Half of its attempts are kept for real failures.
        if request.body is None or len(request.tries.records) >= MOST_ATTEMPTS // 2:
            return False
        if attempt.is_paused or not safe_places(attempt, now):
            return False
        made: float = attempt.tokens
        if not attempt.is_stream:
            made = (now - attempt.began_s) / standing.slow_pace.s_per_token
        most = request.body.max_tokens
        return is_quicker_to_move(
            standing.slowness,
            prompt_tokens=attempt.prompt_tokens,
            made=made,
            kept=made if attempt.flowing else 0,
            max_tokens=most and most - (attempt.prompt_tokens - request.input_tokens),
        )

    async def _probe(self, watch: _Watch, pace: Pace, peers: list[_Watch]) -> None:
        """Race it against its idlest peer. With nothing to go by, its slow start is the test."""
        try:
            links = [
                peer.link
                for peer in peers
                if is_warm(peer.link.engine, peer.link.answered_s.get(pace.model), monotonic())
            ]
            slowness = 1.0
            if peer := min(links, key=lambda link: link.replica.slots, default=None):
                if not peer.replica.has_room(False, 1, 1):
                    return
                own_s, peers_s = await asyncio.gather(
                    _time_probe(watch.link, pace.model), _time_probe(peer, pace.model)
                )
                if own_s and peers_s:
                    slowness = own_s / min(peers_s, _PROBE_TIMEOUT_S)
            standing, now = watch.standing, monotonic()
            if standing.is_out and standing.note_probe(
                slowness, self._traffic.config.ejection, now
            ):
                standing.bring_back(now)
                watch.link.replica.capacity.hold_to(1)
                self._let_in(watch, "keeps up with its peers again, and starts slowly")
        except Exception as error:
            log_bug(error)
        finally:
            watch.probe = None


async def _time_probe(link: Link, model: str) -> float | None:
    """Seconds for each token. None if the engine finds fault with the probe itself."""
    began_s, answer = monotonic(), Answer(COMPLETIONS)
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_S):
            reply = await probe(link, model, _PROBE_TOKENS)
    except OSError:
        return math.inf
    if reply.status != 200:
        return math.inf if reply.status >= 500 else None
    answer.read_plain(reply.body)
    return (monotonic() - began_s) / (answer.output_tokens or _PROBE_TOKENS)


def _has_spare_room(replica: Replica) -> bool:
    """Room that is kept for a promise is of no use to those who wait."""
    return replica.has_room(False, 1 + replica.capacity.kept_slots, 1)
