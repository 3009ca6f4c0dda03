"""Request records for tests."""

from backstay.records.request import AttemptRecord, RequestRecord
from backstay.records.verdict import Verdict


def record(id="r", **changes):
    fields = {
        "time_s": 1_800_000_000.0,
        "api": "chat",
        "tenant": "acme",
        "model": "m",
        "lane": "short",
        "stream": True,
        "status": 200,
        "outcome": "good",
        "reason": "",
        "queue_s": 0.0,
        "first_token_s": 0.05,
        "duration_s": 1.0,
        "input_tokens": 100,
        "output_tokens": 20,
        "attempts": [AttemptRecord("a1", Verdict.OK)],
        "observed": [],
    }
    return RequestRecord(id=id, **fields | changes)
