"""The config's `telemetry` section: logs, traces and the signal for an autoscaler."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from backstay.config.section import Section
from backstay.config.values import Amount, Name, Secret, Weight, parse_url

_TRACES_PATH = "/v1/traces"


def _traces_url(value: str) -> str:
    try:
        return parse_url(value).removesuffix(_TRACES_PATH) + _TRACES_PATH
    except ValueError:
        mend = "write a URL such as http://127.0.0.1:4318, with no query and no credentials"
        raise ValueError(mend) from None


class Traces(Section):
    endpoint: Annotated[str, AfterValidator(_traces_url)]
    """A collector that takes OTLP over HTTP, with or without `/v1/traces`."""
    token: Secret | None = None
    """Sent to the collector as a bearer token."""
    sample: Annotated[Weight, Field(le=1)] = 1
    """The share that is traced of requests with no `traceparent`."""
    service_name: Name = "backstay"
    """The spans' `service.name`."""


class Telemetry(Section):
    log_format: Literal["text", "json"] = "text"
    """Of every process's log. A change needs a restart."""
    log_requests: bool = False
    """Log a line for each request."""
    traces: Traces | None = None
    """Export a trace of each request. It needs the `otlp` extra."""
    target_utilization: Annotated[Amount, Field(ge=0.01, le=1)] = 0.8
    """How full replicas would be at `backstay_model_desired_replicas`."""
