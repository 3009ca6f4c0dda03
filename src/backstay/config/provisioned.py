"""A tenant's promised throughput."""

from backstay.config.section import Section
from backstay.config.values import Amount


class Provisioned(Section):
    tokens_per_second: Amount
    """Output tokens a second that are reserved for this tenant."""
