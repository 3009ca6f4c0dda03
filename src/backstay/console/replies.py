"""The admin port's replies, and how its schema describes them."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import Response
from fastapi.responses import JSONResponse

from backstay.console.guard import Refusal

REFERENCE = "#/components/schemas/{name}"
DOCUMENTED: dict[object, None] = {}  # every type that a route has named


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


def documented(reply: object, description: str) -> dict[str, Any]:
    """`reply` is a struct, or a list of one."""
    DOCUMENTED[reply] = None
    (schema,), _ = msgspec.json.schema_components([reply], ref_template=REFERENCE)
    return {"description": description, "content": {JSONResponse.media_type: {"schema": schema}}}


def json_reply(value: object, status: int = 200) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), status, headers, JSONResponse.media_type)


def outcome_reply(outcome: object) -> Response:
    return error_reply(outcome, None) if isinstance(outcome, Refusal) else json_reply(outcome)


def error_reply(refused: Refusal, headers: Mapping[str, str] | None) -> Response:
    detail = ErrorDetail(refused.message, "invalid_request_error", None, refused.code)
    response = json_reply(ErrorReply(detail), refused.status)
    response.headers.update(headers or {})
    return response
