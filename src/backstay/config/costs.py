"""The config's `costs` section: what GPUs cost, and what tokens are charged at."""

import re
from datetime import date
from decimal import Decimal
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, field_validator

from backstay.config.section import Section
from backstay.config.values import Name

MOST_GPUS = 4096  # of one replica


def parse_decimal(value: object) -> Decimal:
    text = f"{value:f}" if isinstance(value, Decimal) else str(value)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}", text):
        raise ValueError(
            "write a number such as 2.50, with no sign, currency or comma, "
            "and at most 9 digits on each side of the point"
        )
    return Decimal(text)


def parse_date(value: object) -> date:
    try:
        day = date.fromisoformat(str(value))
    except ValueError:
        day = date.min
    if not 1970 <= day.year < 3000:
        raise ValueError("write a date such as 2026-01-31")
    return day


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("write a time zone such as UTC or Europe/Berlin") from None


def _gpus(value: object) -> object:
    if isinstance(value, list):
        if len(set(map(str, value))) < len(value):
            raise ValueError("list each GPU once")
        return value
    if not re.fullmatch(r"[0-9]{1,4}", str(value)) or int(str(value)) > MOST_GPUS:
        raise ValueError(f"write a count from 0 to {MOST_GPUS}, or a list such as [GPU-0c1e]")
    return int(str(value))


Exact = Annotated[Decimal, BeforeValidator(parse_decimal), PlainSerializer(lambda n: f"{n:f}")]
Gpus = Annotated[list[Name] | int, BeforeValidator(_gpus)]


class TokenPrice(Section):
    model: Name
    """The model's own name, and not an alias."""
    since: Annotated[date, BeforeValidator(parse_date)] | None = None
    """The day from which it holds, until the model's next price. If absent, from the beginning."""
    input: Exact
    """For a million input tokens that were not cached."""
    cached: Exact | None = None
    """For a million cached input tokens. By default a tenth of `input`."""
    output: Exact
    """For a million output tokens, reasoning included."""


class Costs(Section):
    currency: Name = "USD"
    """Of every price. It is a label, and nothing is converted."""
    time_zone: Annotated[Name, AfterValidator(lambda name: parse_zone(name).key)] = "UTC"
    """Where days begin, for dated prices and reports."""
    gpu_hour: Exact | None = None
    """The price of one GPU for an hour, unless a replica has its own."""
    cached_weight: Exact = Decimal("0.1")
    """In splitting the cost to serve, the input tokens that a cached token counts as."""
    output_weight: Exact = Decimal(5)
    """In splitting the cost to serve, the input tokens that an output token counts as."""
    prices: list[TokenPrice] = Field(default=[], max_length=10_000)

    @field_validator("prices")
    @classmethod
    def _one_price_at_a_time(cls, prices: list[TokenPrice]) -> list[TokenPrice]:
        first: dict[tuple[str, date | None], int] = {}
        for number, price in enumerate(prices, 1):
            if (other := first.setdefault((price.model, price.since), number)) != number:
                raise ValueError(
                    f"prices {other} and {number} have the same model and `since`; "
                    "remove one, or give it its own date"
                )
        return prices
