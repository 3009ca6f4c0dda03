"""A tenant's promised throughput."""

from pydantic import Field

from backstay.config.section import Section
from backstay.config.values import Amount, Name


class Provisioned(Section):
    tokens_per_second: Amount = Field(le=1e9)
    """Output tokens a second that are reserved for this tenant."""
    model: Name | None = None
    """The model that they are promised of. If absent, room is kept on each that it may use."""
    per_stream: float = Field(default=10, ge=0, le=1e6)
    """Tokens a second that one running answer counts as asking for. 0 counts only waits."""
