"""One frame of the journal. It is stored by name, so a new field needs only a default."""

from typing import TYPE_CHECKING

from msgspec import Struct

import backstay.records
from backstay.records.event import Event

if TYPE_CHECKING:
    import backstay.records.request  # which imports this file; decoders resolve the name later


class Batch(Struct, gc=False, omit_defaults=True):
    """What one gateway process recorded over a span of time. An empty one shows that it lived."""

    run: str  # names the process
    number: int  # from 0, with none skipped unless it was lost
    first_record: int  # how many records came before, lost ones too
    from_s: float  # Unix time
    until_s: float
    records: "list[backstay.records.request.RequestRecord]"
    events: list[Event] = []
