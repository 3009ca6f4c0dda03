"""What `/api/status` answers. `None` means unknown."""

from msgspec import Struct

from backstay.records.bottleneck import Bottleneck
from backstay.records.status import GatewayStatus


class Totals(Struct):
    """Requests that have ended since this `serve` started."""

    requests: int
    by_outcome: dict[str, int]
    by_reason: dict[str, int]
    by_tenant: dict[str, int]
    input_tokens: int
    output_tokens: int


class StatusReport(Struct):
    """`gateway` is null when it does not answer, and `totals` until the journal has been read."""

    version: str
    started_s: float  # Unix time
    ready: bool
    reason: str  # why it is not ready
    gateway: GatewayStatus | None
    totals: Totals | None
    warnings: list[str]
    bottlenecks: list[Bottleneck] = []  # one for each model


def why_not_ready(gateway: GatewayStatus | None) -> str:
    if gateway is None:
        return "the gateway process does not answer"
    if gateway.draining:
        return "the gateway is stopping"
    return "" if gateway.ready else "no replica can serve"
