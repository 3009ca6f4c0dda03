"""Each request's own row."""

from collections.abc import Iterator
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Select, select

from backstay.backends.database import insert_rows
from backstay.ledger.tables import requests
from backstay.records.request import AttemptRecord, RequestRecord

_encode = msgspec.json.Encoder().encode
_decode_attempts = msgspec.json.Decoder(list[AttemptRecord]).decode


def add(connection: Connection, records: list[RequestRecord]) -> None:
    # The driver binds an int at once, and looks for an adapter for a bool (benchmarks/ledger).
    rows = [
        (
            *(r.id, r.time_s + r.duration_s, r.tenant, r.model, r.version, r.outcome, r.reason),
            *(r.client_retry, r.api, r.lane, r.user, r.session, r.fallback, r.status),
            *(+r.stream, +r.is_counted, +r.hedged, +r.unprotected, +r.provisioned, r.resumes),
            *(r.queue_s, r.duration_s, r.first_token_s, r.token_gap_s),
            *(r.input_tokens, r.cached_tokens, r.output_tokens, r.reasoning_tokens),
            *(_encode(r.attempts).decode(), ",".join(r.observed), r.traceparent, +r.drill),
        )
        for r in records
    ]
    insert_rows(connection, requests, rows)


def find(connection: Connection, request_id: str) -> RequestRecord | None:
    if not request_id.isascii():
        return None
    return next(read(connection, select(requests).where(requests.c.id == request_id)), None)


def ended_in(from_s: float, until_s: float) -> Select[*tuple[Any, ...]]:
    return select(requests).where(requests.c.ended_s >= from_s, requests.c.ended_s < until_s)


def read(connection: Connection, query: Select[*tuple[Any, ...]]) -> Iterator[RequestRecord]:
    """`query` selects whole rows."""
    return map(_record, connection.execute(query))


def _record(row: Row[*tuple[Any, ...]]) -> RequestRecord:
    fields = row._asdict()
    del fields["token_gap_s"]
    fields["time_s"] = fields.pop("ended_s") - row.duration_s
    fields["attempts"] = _decode_attempts(row.attempts)
    fields["observed"] = row.observed.split(",") if row.observed else []
    return RequestRecord(**fields)
