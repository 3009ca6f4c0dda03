"""One tenant's limits, and those of its users and sessions.

`check` looks at every limit and spends nothing; `admit` spends from all of them at once.
"""

import math
from collections import OrderedDict
from typing import TypeVar

from backstay.config.schema import Limits, Rate
from backstay.config.schema import Tenant as TenantConfig
from backstay.policy.bucket import Bucket
from backstay.policy.limit import Limit
from backstay.policy.ticket import PRIORITIES
from backstay.wire.refusal import Refusal

# For each tenant. The least recently used is forgotten, and so starts afresh.
MOST_REMEMBERED = 100_000

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Tenant:
    def __init__(self, name: str, own: TenantConfig, limits: Limits, now: float) -> None:
        self.name = name
        self.priority_name = own.priority
        self.priority = PRIORITIES[own.priority]
        self.models = None if own.models is None else frozenset(own.models)
        self.in_flight = 0
        self.body_bytes = 0
        self.users: dict[str, int] = {}  # requests in flight, for users that have any
        quota = own.tokens_per_minute
        self._rate = _bucket(own.rate, now) if own.rate else None
        self._quota = Bucket(quota, quota / 60, now) if quota else None
        self._user_rate = limits.per_user_rate
        self._user_buckets: OrderedDict[str, Bucket] = OrderedDict()
        self._turns: OrderedDict[tuple[str, str], int] = OrderedDict()
        # A bucket's limit is on the wait for it, and a list of models' on the misses: both zero.
        self.models_limit = Limit("models", 0, own.observe, "tenant.")
        self._rate_limit = Limit("rate", 0, own.observe, "tenant.")
        self._quota_limit = Limit("tokens_per_minute", 0, own.observe, "tenant.")
        self._user_rate_limit = Limit("per_user_rate", 0, limits.observe)
        self._concurrency = Limit("concurrency", own.concurrency, own.observe, "tenant.")
        self._per_user = Limit("per_user_concurrency", limits.per_user_concurrency, limits.observe)
        self._per_session = Limit("per_session_turns", limits.per_session_turns, limits.observe)
        counts = (self._concurrency, self._per_user, self._per_session)
        self.has_quota = bool(quota)
        self.is_limited = bool(own.rate or quota or self._user_rate) or any(
            limit.value < math.inf for limit in counts
        )

    def reconfigure(self, own: TenantConfig, limits: Limits, now: float) -> None:
        """Take new limits, and keep all that has been counted and spent."""
        fresh = Tenant(self.name, own, limits, now)
        fresh.in_flight, fresh.body_bytes = self.in_flight, self.body_bytes
        fresh.users, fresh._turns = self.users, self._turns
        for bucket, old in ((fresh._rate, self._rate), (fresh._quota, self._quota)):
            if bucket and old:
                bucket.take_over(old, now)
        if fresh._user_rate == self._user_rate:
            fresh._user_buckets = self._user_buckets
        elif fresh._user_rate:
            for user, old in self._user_buckets.items():
                bucket = fresh._user_buckets[user] = _bucket(fresh._user_rate, now)
                bucket.take_over(old, now)
        for name, value in vars(fresh).items():
            setattr(self, name, value)

    def lists(self, *names: str) -> bool:
        return self.models is None or not self.models.isdisjoint(names)

    def check(self, user: str, session: str, tokens: int, observed: list[str], now: float) -> None:
        """Raises Refusal. A request with no user or session has no limit of that kind."""
        if session:
            turns = self._turns.get((user, session), 0)
            if self._per_session.refuses(turns + 1, observed):
                message = f"This session has used all {turns} of its turns. Start a new session."
                raise Refusal("session_turns", message)
        if user and self._per_user.refuses(self.users.get(user, 0) + 1, observed):
            raise _too_many("user_concurrency", "user", self._per_user)
        if self._concurrency.refuses(self.in_flight + 1, observed):
            raise _too_many("tenant_concurrency", "tenant", self._concurrency)
        if user and (bucket := self._user_buckets.get(user)):
            wait_s = bucket.wait_s(1, now)
            if self._user_rate_limit.refuses(wait_s, observed):
                raise _too_fast(f"user may send {bucket.per_second:g} requests a second", wait_s)
        if bucket := self._rate:
            wait_s = bucket.wait_s(1, now)
            if self._rate_limit.refuses(wait_s, observed):
                raise _too_fast(f"tenant may send {bucket.per_second:g} requests a second", wait_s)
        if bucket := self._quota:
            wait_s = bucket.wait_s(tokens, now)
            if self._quota_limit.refuses(wait_s, observed):
                left = max(0, int(bucket.level(now)))
                raise _too_fast(
                    f"tenant may use {bucket.capacity:.0f} tokens a minute, has {left} left "
                    f"and needs {tokens}",
                    wait_s,
                )

    def admit(self, user: str, session: str, tokens: int, observed: list[str], now: float) -> None:
        """Raises Refusal. Every admitted request must reach `release`."""
        if self.is_limited:
            self.check(user, session, tokens, observed, now)
            self._spend(user, session, tokens, observed, now)
        self.in_flight += 1
        if user:
            self.users[user] = self.users.get(user, 0) + 1

    def _spend(self, user: str, session: str, tokens: int, observed: list[str], now: float) -> None:
        if user and self._user_rate:
            bucket = self._user_buckets.get(user) or _bucket(self._user_rate, now)
            _remember(self._user_buckets, user, bucket)
        if session and self._per_session.value < math.inf:
            _remember(self._turns, (user, session), self._turns.get((user, session), 0) + 1)
        if self._rate or self._user_rate:
            self._spend_rate(user, 1, observed, now)
        if self._quota:
            self.spend_tokens(tokens, observed, now)

    def release(self, user: str) -> None:
        self.in_flight -= 1
        if user and (left := self.users.pop(user) - 1):
            self.users[user] = left

    def spend_tokens(self, tokens: int, observed: list[str], now: float) -> None:
        """Settle the difference between a prompt's estimate and what was really used."""
        # A request that an observing limit would have refused spends nothing from it either.
        if self._quota and self._quota_limit.name not in observed:
            self._quota.spend(tokens, now)

    def refund_rate(self, user: str, observed: list[str], now: float) -> None:
        self._spend_rate(user, -1, observed, now)

    def refund_turn(self, user: str, session: str) -> None:
        if self._turns.get((user, session)):
            self._turns[user, session] -= 1

    def _spend_rate(self, user: str, requests: int, observed: list[str], now: float) -> None:
        if self._rate and self._rate_limit.name not in observed:
            self._rate.spend(requests, now)
        if (bucket := self._user_buckets.get(user)) and self._user_rate_limit.name not in observed:
            bucket.spend(requests, now)


def _bucket(rate: Rate, now: float) -> Bucket:
    return Bucket(rate.burst or max(1, rate.per_second), rate.per_second, now)


def _remember(table: OrderedDict[_Key, _Value], key: _Key, value: _Value) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > MOST_REMEMBERED:
        table.popitem(last=False)


def _too_many(code: str, who: str, limit: Limit) -> Refusal:
    message = f"This {who} already has {limit.value:.0f} requests in flight, which is the limit."
    return Refusal(code, message + " Wait for one to finish.", retry_after_s=1)


def _too_fast(rule: str, wait_s: float) -> Refusal:
    message = f"This {rule}. Try again in {max(wait_s, 0.01):.2f} s."
    return Refusal("rate_limited", message, retry_after_s=wait_s)
