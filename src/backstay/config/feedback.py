"""The config's `feedback` section."""

from pydantic import Field

from backstay.config.section import Section
from backstay.config.values import Amount, Count


class Feedback(Section):
    per_second: Amount = 10
    """Reports a second from one tenant. They spend none of its other limits."""
    burst: Count = Field(default=50, le=100_000)
    """Reports that one tenant may send at once."""
    max_per_tenant: Count = Field(default=1000, le=10_000)
    """One tenant's reports in quarantine. Past this, its new ones get 429."""
