"""Moves the journal's records into the ledger, each exactly once."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Connection

from backstay.backends.database import Database, Unusable
from backstay.ledger import (
    cost_totals,
    coverage,
    events,
    failovers,
    marks,
    requests,
    throughput,
    totals,
)
from backstay.records.request import Batch, RequestRecord
from backstay.storage.journal_reader import JournalReader

# All that is derived from records. It commits with them, and with the place in the journal.
_STEPS: tuple[Callable[[Connection, list[RequestRecord]], None], ...] = (
    requests.add,
    totals.add,
    cost_totals.add,
    throughput.add,
    failovers.add,
)


def catch_up(database: Database, journal: Path, most_reads: int = 4096) -> bool:
    """Whether it has read all there is. Several processes may call this at once."""
    for _ in range(most_reads):
        with database.writing() as connection:
            first, offset = (marks.read(connection, name) for name in (marks.SEGMENT, marks.OFFSET))
            with contextlib.closing(JournalReader(journal, first=first, offset=offset)) as reader:
                try:
                    batches = reader.read_batches()
                except OSError as error:
                    message = f"cannot read the journal in {journal}: {error.strerror}"
                    raise Unusable(message) from None
            if not batches:
                return True
            take(connection, batches)
            marks.write(
                connection, dict(zip((marks.SEGMENT, marks.OFFSET), reader.place, strict=True))
            )
            if reader.is_at_end:
                return True
    return False


def take(connection: Connection, batches: list[Batch]) -> None:
    """A batch that the ledger has had before is skipped."""
    fresh = coverage.claim(connection, batches)
    events.add(connection, (event for batch in fresh for event in batch.events))
    if records := [record for batch in fresh for record in batch.records]:
        for step in _STEPS:
            step(connection, records)
