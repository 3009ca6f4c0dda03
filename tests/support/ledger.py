"""A ledger in a state folder, filled with whatever records a test chooses."""

import itertools

from backstay.ledger import intake
from backstay.ledger.store import open_ledger
from backstay.records.request import Batch
from backstay.storage.state import StateFolder
from tests.storage.samples import record

_ids = itertools.count()


def ended(at_s, **changes):
    """A record of a request that ended at this Unix time."""
    made = record(changes.pop("id", f"req_{next(_ids):024x}"), **changes)
    made.time_s = at_s - made.duration_s
    return made


def filled(folder, records=(), *, from_s=None, until_s=None):
    """As if one gateway had run from the first record to the last, or between the given times."""
    folder.mkdir(exist_ok=True)
    database = open_ledger(StateFolder(folder))
    fill(database, records, from_s=from_s, until_s=until_s)
    return database


def fill(database, records, *, from_s=None, until_s=None):
    times = [*(r.ended_s for r in records), *(s for s in (from_s, until_s) if s is not None)]
    if times:
        batch = Batch(f"run{next(_ids)}", 0, 0, min(times), max(times), list(records))
        with database.writing() as connection:
            intake.take(connection, [batch])
