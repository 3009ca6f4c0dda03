"""The cost report. Money is in `CostReport.currency`, and `None` means unknown."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct

Part = Literal["answers", "retries", "hedges", "failures", "canaries", "idle", "unrecorded"]


class PerMillion(Struct):
    input: Decimal
    cached: Decimal
    output: Decimal


class ModelCost(Struct):
    """What a model's answers cost on the replicas that have a price."""

    model: str
    input_tokens: int  # cached ones included
    cached_tokens: int
    output_tokens: int
    answers: Decimal
    all_in: Decimal  # with its share of every other part
    per_million: PerMillion | None
    per_million_all_in: PerMillion | None


class ReplicaCost(Struct):
    replica: str
    gpu_hours: Decimal
    paid: Decimal | None
    parts: dict[Part, Decimal]  # they add up to `paid`, and are empty where it is unknown


class Serving(Struct):
    paid: Decimal | None  # for the replicas that have a price
    parts: dict[Part, Decimal]  # they add up to `paid`
    attempts: dict[Part, int]  # canaries too
    models: list[ModelCost]
    unassigned: Decimal  # of replicas with no known model; with each `all_in`, it makes `paid`
    replicas: list[ReplicaCost]
    method: str


class Charge(Struct):
    """The charged requests that have these keys. A key that is not grouped by is None."""

    day: str | None
    tenant: str | None
    model: str | None
    session: str | None  # a pseudonym
    requests: int
    input_tokens: int  # cached ones included
    cached_tokens: int | None  # None if no engine said
    output_tokens: int  # reasoning included
    charge: Decimal | None  # of those that have a price
    saved: Decimal | None  # by prefix caching
    could_save: Decimal | None  # more, in sessions; None if none of its requests named one
    could_save_at_most: Decimal | None  # more, if all input had been cached
    unpriced_requests: int
    estimated_requests: int  # whose tokens no engine counted
    cache_unknown_requests: int  # whose engine did not say what was cached


class Charges(Struct):
    total: Charge
    by_tenant: list[Charge]
    by_model: list[Charge]
    by_day: list[Charge]
    by_session: list[Charge]  # the heaviest, or the one that was asked for
    detail: list[Charge]  # by day, tenant and model
    uncharged_requests: int | None
    method: str
    caching_method: str


class CostGap(Struct):
    from_s: float
    until_s: float
    cause: str
    records_lost: int | None


class CostReport(Struct):
    from_s: float
    until_s: float
    time_zone: str
    currency: str
    incomplete: bool
    gaps: list[CostGap]
    serving: Serving | None  # None in a report on one tenant or session
    charges: Charges
    notes: list[str]
