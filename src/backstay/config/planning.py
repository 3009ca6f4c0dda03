"""The config's `planning` section: what a plan needs to know and no replica can say."""

from typing import Annotated, Literal

from pydantic import Field

from backstay.config.section import Section
from backstay.config.values import Amount, Count, Seconds

MOST_TOKENS_PER_SECOND = 1e12

FailureKind = Literal["replica", "node", "zone", "region"]
Throughput = Annotated[Amount, Field(le=MOST_TOKENS_PER_SECOND)]


class Failure(Section):
    kind: FailureKind
    """What fails. A node, zone or region takes all of its replicas with it."""
    mtbf: Seconds
    """The mean time that each one works before it fails."""
    repair: Seconds
    """The mean time until it is back."""


class Planning(Section):
    gateways: Count = 1
    """How many gateways serve these replicas. A plan warns of a lone one."""
    drill_within: Seconds = 30 * 86400
    """A plan warns if no failover drill has passed in this long."""
    failures: list[Failure] = Field(default=[], max_length=32)
    """The rates from which `plan tiers` estimates availability."""
