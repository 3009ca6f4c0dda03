"""What every API's reply can be asked for, and the events and errors they share."""

from typing import Any, Protocol

from backstay.sim.choice import Choice, Delta
from backstay.sim.connection import Reply, json_reply, to_json
from backstay.sim.dialects.dialect import Dialect, nested_error
from backstay.sim.job import Job
from backstay.sim.refusal import Refusal

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Shape(Protocol):
    """A plain call asks only for `whole`, and a stream for the rest."""

    job: Job

    def whole(self) -> object:
        """The reply to a plain call. Raises Refusal if there is none to give."""

    def opening(self) -> bytes:
        return b""

    def event(self, choice: Choice, delta: Delta) -> bytes:
        return b""

    def closing(self) -> bytes:
        return b""

    def terminator(self) -> bytes:
        """The marker that ends a stream, where the API has one that says nothing of success."""
        return b""

    def error(self, refusal: Refusal) -> bytes:
        """Within a stream every dialect nests its error, and only llama.cpp leaves off the end."""
        dialect = self.job.dialect
        end = b"" if dialect.name == "llamacpp" else self.terminator()
        return data_event(dialect.stream_error(refusal)) + end


def data_event(value: object) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data_event({"type": name, **fields}))


def anthropic_error(dialect: Dialect, refusal: Refusal) -> Json:
    if dialect.name == "vllm":
        kind = nested_error(refusal)["error"]["type"]
    else:
        kind = _ANTHROPIC_TYPES.get(refusal.status, "api_error")
    return {"type": kind, "message": refusal.message}


def error_reply(dialect: Dialect, path: str, refusal: Refusal) -> Reply:
    if path.startswith("/v1/messages") and dialect.name != "llamacpp":
        body: object = {"type": "error", "error": anthropic_error(dialect, refusal)}
    elif path == "/v1/responses":
        # Even SGLang, whose errors are flat elsewhere, nests them here.
        body = dialect.stream_error(refusal)
    else:
        body = dialect.error(refusal)
    return json_reply(body, refusal.status)
