"""Watches the failure domains: hurries their polls, and tells each outage in one line."""

import time
from collections import deque
from time import monotonic

from backstay.gateway import events
from backstay.gateway.fleet import Link
from backstay.gateway.traffic import Traffic
from backstay.policy.domains import Domain
from backstay.policy.outages import STALL, News
from backstay.policy.replica import Replica
from backstay.records.event import Event
from backstay.records.status import DomainStatus, Outage
from backstay.records.verdict import Verdict

_MUTE_S = 2.0
_MOST_HELD_LINES = 4096


class OutageWatch:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._outages = traffic.scheduler.outages
        self._swept_s = self._attentive_s = monotonic()
        self._held: deque[tuple[Replica, Event]] = deque(maxlen=_MOST_HELD_LINES)
        traffic.fleet.watcher = self

    def note_poll(self, link: Link) -> None:
        self._note(link, False, monotonic())

    def hold(self, replica: Replica, news: Event) -> None:
        """Until it is known whether the news is of the replica or of its domain."""
        self._held.append((replica, news))
        self._outages.note_change(monotonic())

    def sweep(self, now: float) -> None:
        traffic, outages = self._traffic, self._outages
        if now - self._swept_s > traffic.horizon_s:
            self._attentive_s = now  # the gateway was held up, and answers may be waiting
        self._swept_s = now
        if not (outages.members or self._held):
            return
        timeout_s = traffic.config.failover.stall_timeout
        for link in traffic.fleet.links.values():
            unanswered_s = now - max(link.asked_s, link.heard_s, self._attentive_s)
            self._note(link, unanswered_s >= min(_MUTE_S, timeout_s / 2), now)
        if (news := outages.review(now)) is not None:
            self._tell(news)
        for domain in outages.told:
            self._vacate(domain, now - timeout_s)

    def outages(self) -> list[Outage]:
        unix_s = time.time() - monotonic()
        return [
            Outage(
                domain.kind,
                domain.name,
                unix_s + since_s,
                self._reason(domain),
                [replica.name for replica in self._outages.members[domain]],
            )
            for domain, since_s in self._outages.told.items()
        ]

    def domains(self) -> list[DomainStatus]:
        outages, nearness = self._outages, self._traffic.scheduler.placement.nearness
        return [
            DomainStatus(
                kind=domain.kind,
                name=domain.name,
                is_lost=outages.is_lost(domain),
                is_near=nearness is not None and nearness.is_near(domain),
                replicas=len(members),
                ready=sum(r.is_in_service and r not in outages.cut_off for r in members),
                requests_in_flight=sum(replica.slots for replica in members),
                outages=outages.losses[domain],
            )
            for domain, members in outages.members.items()
        ]

    def _note(self, link: Link, is_mute: bool, now: float) -> None:
        links = self._traffic.fleet.links
        for mate in self._outages.note(link.replica, link.alive_s, is_mute, now):
            links[mate].woken.set()

    def _tell(self, news: News) -> None:
        outages = self._outages
        for domain, lost_s in news.back.items():
            events.tell(
                events.event("outage", domain.name, f"{domain} is back after {lost_s:.0f} s")
            )
        for domain in news.lost:
            count, reason = len(outages.members[domain]), self._reason(domain)
            line = f"{domain} is lost, with its {count} replica(s): {reason}"
            since_s = time.time() - monotonic() + outages.told[domain]
            events.tell(events.event("outage", domain.name, line, "warning", time_s=since_s))
        covered = outages.told.keys() | news.back.keys()
        for replica, held in self._held:
            if covered.isdisjoint(replica.domains):
                events.tell(held)
        self._held.clear()

    def _reason(self, domain: Domain) -> str:
        links = self._traffic.fleet.links
        reasons = (
            links[r].reason or r.exclusions.get(STALL) for r in self._outages.members[domain]
        )
        return next(filter(None, reasons), "it does not answer polls")

    def _vacate(self, domain: Domain, silent_since_s: float) -> None:
        """A replica's stall is proof for silent neighbours that could never prove their own."""
        members = self._outages.members[domain]
        if not any(STALL in replica.exclusions for replica in members):
            return
        for link in (self._traffic.fleet.links[replica] for replica in members):
            for attempt in list(link.attempts) if link.alive_s < silent_since_s else ():
                is_due = attempt.began_s < silent_since_s and not attempt.is_paused
                if is_due and attempt in link.attempts and attempt.could_move:
                    attempt.stop(Verdict.MOVED, f"its {domain} is lost")
