"""Exact amounts as decimals."""

import math
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

PLACES = 6  # for shares of GPU time, which have no exact decimal

_Key = TypeVar("_Key")


def decimal(units: int, places: int = PLACES) -> Decimal:
    """`units` of the last place, with no trailing zero. No context can round it."""
    whole, rest = divmod(abs(units), 10**places)
    return Decimal(f"{'-' * (units < 0)}{whole}.{rest:0{places}}".rstrip("0"))


def units(amount: Fraction) -> int:
    return round(amount * int(10**PLACES))


def apportion(total: int, weights: Mapping[_Key, Fraction | int]) -> dict[_Key, int]:
    """Whole shares of `total`, unless all weights are 0. The largest remainders round up."""
    whole = sum(weights.values())
    exact = {key: Fraction(total * weight, whole or 1) for key, weight in weights.items()}
    shares = {key: math.floor(share) for key, share in exact.items()}
    if whole:
        by_remainder = sorted(exact, key=lambda key: shares[key] - exact[key])
        for key in by_remainder[: total - sum(shares.values())]:
            shares[key] += 1
    return shares
