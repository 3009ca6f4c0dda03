"""Finds in the journal the requests that each window of wrong answers touches."""

import contextlib
from pathlib import Path

from backstay.policy.taint import authors, is_tainted
from backstay.records.problem import Problem
from backstay.records.taint import TaintedRequest, TaintReport
from backstay.storage import segments
from backstay.storage.journal_reader import JournalReader
from backstay.storage.state import StateFolder
from backstay.storage.taints import read_taints


def report_taints(state: Path) -> list[TaintReport]:
    """It blocks on the disk, and raises Problem."""
    journal, taints = StateFolder(state).journal, read_taints(state)
    if not taints:
        return []
    numbers = segments.numbers(journal)
    from_s = segments.begun_s(numbers[0]) if numbers else None
    reports = [
        TaintReport(t, [], from_s is not None and from_s <= t.from_s, from_s) for t in taints
    ]
    # A record is written after its request ends, so earlier segments hold none of these.
    earliest_s = min(taint.from_s for taint in taints)
    first = max((n for n in numbers if segments.begun_s(n) <= earliest_s), default=0)
    with contextlib.closing(JournalReader(journal, first=first)) as reader:
        try:
            _gather(reader, reports)
        except OSError as error:
            raise Problem(f"cannot read the journal in {journal}: {error.strerror}") from None
    for report in reports:
        report.requests.sort(key=lambda request: request.time_s)
        report.journal_damaged = reader.damaged
    return reports


def _gather(reader: JournalReader, reports: list[TaintReport]) -> None:
    while batch := reader.read():
        began_s = min(record.time_s for record in batch)
        ended_s = max(record.time_s + record.duration_s for record in batch)
        for report in reports:
            taint = report.window
            if taint.from_s <= ended_s and (taint.until_s is None or began_s <= taint.until_s):
                report.requests += (
                    TaintedRequest(r.id, r.tenant, r.time_s, r.duration_s, len(authors(r)) > 1)
                    for r in batch
                    if is_tainted(r, taint)
                )
