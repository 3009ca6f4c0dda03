"""Recorded workloads in the Azure and Mooncake formats, and what they add up to."""

import math
from contextlib import closing
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from backstay.records.problem import Problem
from backstay.tables.lines import file_name
from backstay.tables.rows import Row, read_rows

BLOCK_TOKENS = 512
MAX_TOKENS = 2_000_000  # in one prompt or answer
MAX_REQUESTS = 2_000_000

_FORMATS = {
    "azure": ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    "mooncake": ("timestamp", "input_length", "output_length", "hash_ids"),
}


class TraceRequest(Struct, frozen=True, gc=False):
    time_s: float  # from the start of the trace
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # an id for each leading block of the prompt; the rest is unique
    user: str | None = None

    def capped(self, input_tokens: int | None, output_tokens: int | None) -> "TraceRequest":
        """Cut to at most these sizes. The prompt keeps its start, and so its shared prefix."""
        return replace(
            self,
            input_tokens=min(self.input_tokens, input_tokens or self.input_tokens),
            output_tokens=min(self.output_tokens, output_tokens or self.output_tokens),
        )


class Trace(Struct, frozen=True):
    format: str
    requests: list[TraceRequest]  # in order of time, from 0


class Sizes(Struct):
    total: int
    p50: int
    p90: int
    p99: int
    max: int


class TraceSummary(Struct):
    format: str
    requests: int
    duration_s: float  # from the first request to the last
    requests_per_second: float | None
    input_tokens: Sizes
    output_tokens: Sizes
    reusable_share: float  # of prompt tokens, what one cache that forgets nothing would hold


def read_trace(path: Path, *, limit: int | None = None) -> Trace:
    """The file's first `limit` rows, or all. It is read whole, so a bad row stops no replay."""
    requests: list[TraceRequest] = []
    layout = ""
    with closing(read_rows(path, _FORMATS)) as rows:
        for row in islice(rows, limit and min(limit, MAX_REQUESTS + 1)):
            if len(requests) == MAX_REQUESTS:
                cause = f"a trace is at most {MAX_REQUESTS:,} requests"
                raise Problem(f"{file_name(path)}:{row.line}: {cause}; pass --limit")
            layout = row.layout
            requests.append(_azure(row) if layout == "azure" else _mooncake(row))
    if not requests:
        raise Problem(f"{file_name(path)}: there is a header and no request; add rows below it")
    requests.sort(key=lambda request: request.time_s)
    start_s = requests[0].time_s
    for i, request in enumerate(requests):
        requests[i] = replace(request, time_s=round(request.time_s - start_s, 6))
    return Trace(layout, requests)


def _azure(row: Row) -> TraceRequest:
    time_s = row.time_s("TIMESTAMP")
    return TraceRequest(time_s, _tokens(row, "ContextTokens"), _tokens(row, "GeneratedTokens"))


def _mooncake(row: Row) -> TraceRequest:
    time_s = row.number("timestamp") / 1000
    if not 0 <= time_s < 1e10:
        raise row.problem("timestamp", "this is out of range; write milliseconds from the start")
    tokens, blocks = _tokens(row, "input_length"), row.integers("hash_ids")
    # One to spare, for a recorder that also counts the block in which the answer starts.
    if len(blocks) > math.ceil(tokens / BLOCK_TOKENS) + 1:
        cause = f"{len(blocks)} ids are too many for {tokens} tokens"
        raise row.problem("hash_ids", f"{cause}; give one for each block of {BLOCK_TOKENS} tokens")
    return TraceRequest(time_s, tokens, _tokens(row, "output_length"), blocks)


def _tokens(row: Row, column: str) -> int:
    tokens = row.integer(column)
    if not 0 <= tokens <= MAX_TOKENS:
        raise row.problem(column, f"{tokens:.10g} is out of range; write 0 to {MAX_TOKENS:,}")
    return tokens


def summarise(trace: Trace) -> TraceSummary:
    requests = trace.requests
    duration_s = requests[-1].time_s - requests[0].time_s
    inputs = _sizes([request.input_tokens for request in requests])
    return TraceSummary(
        format=trace.format,
        requests=len(requests),
        duration_s=round(duration_s, 6),
        requests_per_second=round(len(requests) / duration_s, 3) if duration_s else None,
        input_tokens=inputs,
        output_tokens=_sizes([request.output_tokens for request in requests]),
        reusable_share=round(_reusable_tokens(requests) / (inputs.total or 1), 4),
    )


def _sizes(sizes: list[int]) -> Sizes:
    sizes.sort()
    ranks = (math.ceil(len(sizes) * percent / 100) for percent in (50, 90, 99, 100))
    return Sizes(sum(sizes), *(sizes[rank - 1] for rank in ranks))


def _reusable_tokens(requests: list[TraceRequest]) -> int:
    # A tree of prefixes: (parent, id) gives a block's own number and its longest length so far.
    seen: dict[tuple[int, int], tuple[int, int]] = {}
    reusable = 0
    for request in requests:
        parent = -1
        starts = range(0, request.input_tokens, BLOCK_TOKENS)
        for block, start in zip(request.blocks, starts, strict=False):
            tokens = min(BLOCK_TOKENS, request.input_tokens - start)
            number, held = seen.get((parent, block), (len(seen), 0))
            seen[parent, block] = number, max(held, tokens)
            reusable += min(held, tokens)
            parent = number
    return reusable
