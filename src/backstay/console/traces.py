"""Makes a trace of each record and exports it over OTLP. It needs the `otlp` extra."""

import logging
from collections import Counter

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from backstay import __version__
from backstay.config.telemetry import Traces
from backstay.console.tally import PROVIDER, operation
from backstay.records.attempts import Step, steps
from backstay.records.problem import Problem
from backstay.records.request import RequestRecord
from backstay.records.verdict import Verdict

EXPORT_S = 5.0  # with the exporter's own retries
MOST_BEHIND_S = 300.0
_REQUESTS_AT_ONCE = 256
_NO_ERROR = (Verdict.OK, Verdict.OUTRUN, Verdict.MOVED, Verdict.CANCELLED)

_Attributes = dict[str, str | int | float | bool]
_extract = TraceContextTextMapPropagator().extract


class _Ended(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class Tracer:
    def __init__(self, config: Traces, export_s: float = EXPORT_S) -> None:
        self.config = config
        # It would log each retry of each batch, where one warning in `status` says as much.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)
        headers = {"authorization": f"Bearer {config.token}"} if config.token else None
        self._exporter = OTLPSpanExporter(config.endpoint, headers=headers, timeout=export_s)
        service = {"service.name": config.service_name, "service.version": __version__}
        provider = TracerProvider(
            ParentBasedTraceIdRatio(config.sample), Resource.create(service), shutdown_on_exit=False
        )
        self._is_failing = False
        self._ended = _Ended()
        provider.add_span_processor(self._ended)
        self._tracer = provider.get_tracer("backstay", __version__)

    def send(self, records: list[RequestRecord], counts: Counter[str], now: float) -> None:
        """It blocks. Raises Problem while traces are being dropped."""
        fresh = [record for record in records if now - record.ended_s <= MOST_BEHIND_S]
        counts["dropped"] += len(records) - len(fresh)
        for first in range(0, len(fresh), _REQUESTS_AT_ONCE):
            spans = self._ended.spans = []
            if sampled := sum(map(self._trace, fresh[first : first + _REQUESTS_AT_ONCE])):
                self._is_failing = self._exporter.export(spans) is not SpanExportResult.SUCCESS
                counts["dropped" if self._is_failing else "sent"] += sampled
        if self._is_failing:
            raise Problem(
                f"traces are being dropped: {self.config.endpoint} does not take them; check "
                "that it takes OTLP over HTTP (usually port 4318), and telemetry.traces.token"
            )
        if len(fresh) < len(records):
            raise Problem(
                f"traces more than {MOST_BEHIND_S:g} s behind were dropped; "
                "if that goes on, lower telemetry.traces.sample"
            )

    def close(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _trace(self, record: RequestRecord) -> bool:
        """Whether it was sampled."""
        caller = _extract({"traceparent": record.traceparent}, Context())
        name = f"{operation(record.api)} {record.model}".rstrip()
        arrived_ns = _ns(record.time_s)
        span = self._tracer.start_span(name, caller, SpanKind.SERVER, start_time=arrived_ns)
        if not span.is_recording():
            return False
        span.set_attributes(_of_request(record))
        if record.first_token_s is not None:
            span.add_event("first_token", timestamp=arrived_ns + _ns(record.first_token_s))
        if record.outcome == "bad":
            span.set_status(StatusCode.ERROR, record.reason)
        within = set_span_in_context(span, caller)
        for number, step in enumerate(steps(record), 1):
            began_ns = arrived_ns + _ns(step.began_s)
            about = _of_attempt(record, number, step)
            child = self._tracer.start_span(
                "attempt", within, SpanKind.CLIENT, about, start_time=began_ns
            )
            if step.attempt.verdict not in _NO_ERROR:
                child.set_attribute("error.type", step.attempt.verdict.value)
                child.set_status(StatusCode.ERROR, step.attempt.verdict.value)
            child.end(began_ns + _ns(step.attempt.duration_s))
        span.end(arrived_ns + _ns(record.duration_s))
        return True


def _of_request(r: RequestRecord) -> _Attributes:
    about: dict[str, str | int | float | bool | None] = {
        "gen_ai.operation.name": operation(r.api),
        "gen_ai.provider.name": PROVIDER,
        "gen_ai.request.model": r.model,
        "gen_ai.request.stream": r.stream,
        "gen_ai.conversation.id": r.session,
        "gen_ai.usage.input_tokens": r.input_tokens,
        "gen_ai.usage.output_tokens": r.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": r.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": r.reasoning_tokens,
        "http.response.status_code": r.status,
        "error.type": r.reason if r.outcome == "bad" else None,
        "user.hash": r.user,
        "backstay.request_id": r.id,
        "backstay.tenant": r.tenant,
        "backstay.version": r.version,
        "backstay.lane": r.lane,
        "backstay.outcome": r.outcome,
        "backstay.reason": r.reason,
        "backstay.queue_s": r.queue_s,
        "backstay.resumes": r.resumes,
        "backstay.fallback": r.fallback,
    }
    return {name: value for name, value in about.items() if value is not None and value != ""}


def _of_attempt(record: RequestRecord, number: int, step: Step) -> _Attributes:
    """Its tokens have names of their own, or a backend's sums would count them twice."""
    return {
        "backstay.request_id": record.id,
        "backstay.attempt": number,
        "backstay.role": step.role,
        "backstay.replica": step.attempt.replica,
        "backstay.verdict": step.attempt.verdict.value,
        "backstay.input_tokens": step.attempt.input_tokens,
        "backstay.output_tokens": step.attempt.output_tokens,
    }


def _ns(seconds: float) -> int:
    return max(0, round(seconds * 1e9))
