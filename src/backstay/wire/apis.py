"""The APIs that Backstay relays: what each needs in a request, and the shape of its errors."""

from typing import Literal

from msgspec import Struct

from backstay.wire.lenient import dumps
from backstay.wire.refusal import Refusal


class Api(Struct, frozen=True):
    name: str
    path: bytes
    # A request needs one of these fields, of one of its types.
    prompts: dict[str, tuple[type, ...]]
    # The fields that bound the output, the API's own first. None for one that generates nothing.
    output_fields: tuple[str, ...] = ()
    shape: Literal["openai", "responses", "anthropic"] = "openai"
    counts_only: bool = False

    def error_body(self, refusal: Refusal) -> bytes:
        if self.shape == "anthropic":
            error = {"type": refusal.anthropic_type, "message": refusal.message}
            return dumps({"type": "error", "error": error | {"code": refusal.code}})
        return openai_error_body(refusal)

    def error_event(self, refusal: Refusal, sequence_number: int) -> bytes:
        if self.shape == "openai":
            return b"data: %b\n\n" % self.error_body(refusal)
        if self.shape == "anthropic":
            return b"event: error\ndata: %b\n\n" % self.error_body(refusal)
        # The Responses API's event is flat, but the `openai` client raises only on an `error` key.
        error = _openai_error(refusal)
        event = error | {"type": "error", "sequence_number": sequence_number, "error": error}
        return b"event: error\ndata: %b\n\n" % dumps(event)


def _openai_error(refusal: Refusal) -> dict[str, object]:
    return {
        "message": refusal.message,
        "type": refusal.openai_type,
        "param": refusal.param,
        "code": refusal.code,
    }


def openai_error_body(refusal: Refusal) -> bytes:
    return dumps({"error": _openai_error(refusal)})


# Each engine reads a different one of these first, so a cap must hold for all that are present.
_MAX_TOKENS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
)
_MAX_OUTPUT_TOKENS = ("max_output_tokens", *(f for f in _MAX_TOKENS if f != "max_output_tokens"))

CHAT = Api("chat", b"/v1/chat/completions", {"messages": (list,)}, _MAX_TOKENS)
COMPLETIONS = Api(
    "completions",
    b"/v1/completions",
    {"prompt": (str, list, dict), "prompt_embeds": (str, list)},
    _MAX_TOKENS,
)
EMBEDDINGS = Api("embeddings", b"/v1/embeddings", {"input": (str, list), "messages": (list,)})
RESPONSES = Api(
    "responses", b"/v1/responses", {"input": (str, list)}, _MAX_OUTPUT_TOKENS, "responses"
)
MESSAGES = Api("messages", b"/v1/messages", {"messages": (list,)}, _MAX_TOKENS, "anthropic")
RERANK = Api("rerank", b"/v1/rerank", {"query": (str, dict)})
COUNT_MESSAGES = Api(
    "messages", b"/v1/messages/count_tokens", MESSAGES.prompts, (), "anthropic", counts_only=True
)
COUNT = Api(
    "count",
    b"/v1/tokens/count",
    {"messages": (list,), "prompt": (str, list), "input": (str, list)},
    counts_only=True,
)

BY_PATH = {
    api.path: api
    for api in (CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, MESSAGES, RERANK, COUNT_MESSAGES, COUNT)
}
