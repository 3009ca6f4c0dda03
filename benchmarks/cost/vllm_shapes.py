"""The bytes that vLLM sends, in its shapes and sizes."""

import json

from benchmarks.cost.workload import ANSWER_TOKENS, MODEL, answer

CONTEXT_TOKENS = 131072
KV_TOKENS = 4_000_000
VERSION = "0.32.0"
_CREATED = 1790000000
_FINGERPRINT = f"vllm-{VERSION}-0badcafe"
_HEAD = b"date: Mon, 21 Sep 2026 14:13:20 GMT\r\nserver: uvicorn\r\n"
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\n" + _HEAD + b"content-type: text/event-stream; charset=utf-8\r\n"
    b"vary: Origin\r\ntransfer-encoding: chunked\r\n\r\n"
)
STREAM_END = b"0\r\n\r\n"


def reply(body: str, status: str = "200 OK", kind: str = "application/json") -> bytes:
    fields = f"content-length: {len(body)}\r\ncontent-type: {kind}\r\nvary: Origin\r\n\r\n"
    return b"HTTP/1.1 %b\r\n%b%b" % (status.encode(), _HEAD, (fields + body).encode())


def models() -> str:
    permission = {"id": "modelperm-0123456789abcdef", "object": "model_permission"}
    model = {"id": MODEL, "object": "model", "created": _CREATED, "owned_by": "vllm"}
    model |= {"root": MODEL, "parent": None, "max_model_len": CONTEXT_TOKENS}
    return json.dumps({"object": "list", "data": [model | {"permission": [permission]}]})


def tokenized(count: int) -> str:
    tokens = ("1234," * count)[:-1]
    return (
        f'{{"count":{count},"max_model_len":{CONTEXT_TOKENS},'
        f'"tokens":[{tokens}],"token_strs":null}}'
    )


def _opening(ticket: int, kind: str) -> str:
    return (
        f'{{"id":"chatcmpl-{ticket:016x}","object":"{kind}",'
        f'"created":{_CREATED},"model":"{MODEL}","choices":['
    )


def _usage(prompt_tokens: int, output_tokens: int) -> str:
    return (
        f'"usage":{{"prompt_tokens":{prompt_tokens},'
        f'"total_tokens":{prompt_tokens + output_tokens},"completion_tokens":{output_tokens}'
    )


def completion(ticket: int, prompt_tokens: int) -> str:
    return (
        f'{_opening(ticket, "chat.completion")}{{"index":0,"message":{{"role":"assistant",'
        f'"content":"{answer(ticket)}","refusal":null,"annotations":null,"audio":null,'
        '"function_call":null,"reasoning":null},"logprobs":null,"finish_reason":"stop",'
        '"stop_reason":null,"token_ids":null,"routed_experts":null}],"service_tier":null,'
        f'"system_fingerprint":"{_FINGERPRINT}",{_usage(prompt_tokens, ANSWER_TOKENS)},'
        '"prompt_tokens_details":null,"completion_tokens_details":null},"prompt_logprobs":null,'
        '"prompt_token_ids":null,"prompt_text":null,"kv_transfer_params":null,'
        '"ec_transfer_params":null,"metrics":null}'
    )


def chunk(data: str) -> bytes:
    """One event as one HTTP chunk."""
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data.encode())


class Events:
    """The data of one stream's events."""

    def __init__(self, ticket: int) -> None:
        self._opening = _opening(ticket, "chat.completion.chunk")

    def role(self) -> str:
        return (
            f'{self._opening}{{"index":0,"delta":{{"role":"assistant","content":""}},'
            '"logprobs":null,"finish_reason":null}],"prompt_token_ids":null,"prompt_text":null}'
        )

    def token(self, text: str, *, last: bool = False) -> str:
        finish = '"stop","stop_reason":null' if last else "null"
        return (
            f'{self._opening}{{"index":0,"delta":{{"content":"{text}"}},"logprobs":null,'
            f'"finish_reason":{finish},"token_ids":null}}]}}'
        )

    def usage(self, prompt_tokens: int, output_tokens: int) -> str:
        return (
            f"{self._opening}],{_usage(prompt_tokens, output_tokens)}}},"
            f'"system_fingerprint":"{_FINGERPRINT}"}}'
        )
