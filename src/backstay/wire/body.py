"""Reads a request's body: the few fields that the gateway needs, and the rest left as it came."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from backstay.wire.apis import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, RESPONSES, Api
from backstay.wire.lenient import loads, split_fields
from backstay.wire.prompt import MAX_DEPTH, Estimate, Prompt, check_depth, estimate_json, too_deep
from backstay.wire.refusal import invalid, quoted

MAX_FIELDS = 256
MAX_CHOICES = 1024
_MOST_TOKENS = 2**40

_TYPE_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "true or false"}

# What reaches the model. The first kind may hold pictures; in the second all is text.
_CONVERSATION = ("messages", "input", "prompt", "system", "query", "documents", "content")
_MATERIAL = (
    *("tools", "functions", "instructions", "suffix", "texts", "input_ids"),
    *("chat_template", "chat_template_kwargs"),
)
_NOT_CHAT = frozenset(("input", "prompt", "query", "content", "suffix", "texts", "input_ids"))
_CHOICE_FIELDS = ("n", "best_of", "n_cmpl")
# These would let a caller jump an engine's queue, pick its slot or reach another's KV memory.
_GATEWAY_ONLY = (
    *("priority", "id_slot", "kv_transfer_params", "ec_transfer_params", "extra_key"),
    *("rid", "request_id", "session_params", "lora_path", "data_parallel_rank", "routed_dp_rank"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"),
)
_OPTIONS = (
    *("model", "stream", "user", "cache_salt", "min_tokens", "vllm_xargs", "metadata"),
    *("prompt_embeds", *COMPLETIONS.output_fields, *_CHOICE_FIELDS),
)
_IS_CONVERSATION = dict.fromkeys(_CONVERSATION, True) | dict.fromkeys(_MATERIAL, False)
_READ = frozenset((*_IS_CONVERSATION, *_OPTIONS, *_GATEWAY_ONLY))
_UNUSUAL = frozenset((*_GATEWAY_ONLY, *_CHOICE_FIELDS, "vllm_xargs", "metadata", "prompt_embeds"))


class Body(Struct, gc=False):
    source: bytes | dict[str, Raw]  # the caller's own bytes, until a field must be read or changed
    model: str | None
    stream: bool
    user: str | None
    max_tokens: int | None  # the largest of the API's output fields; None if unbounded
    estimate: Estimate
    prompts: int = 1  # a batch holds several
    choices: int = 1  # answers asked for each prompt

    @property
    def has_tools(self) -> bool:
        return not isinstance(self.source, bytes) and "tools" in self.source

    @property
    def fields(self) -> dict[str, Raw]:
        """In the caller's order, each once. They are what goes upstream."""
        if isinstance(self.source, bytes):
            self.source = split_fields(self.source)
        return self.source


class _TextMessage(Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str


_Tokens = Annotated[int, Meta(gt=0, le=_MOST_TOKENS)]


class _SimpleChat(Struct, forbid_unknown_fields=True, gc=False):
    messages: Annotated[list[_TextMessage], Meta(min_length=1)]
    model: Annotated[str, Meta(min_length=1)]
    stream: bool = False
    user: str | None = None
    max_tokens: _Tokens = 0
    max_completion_tokens: _Tokens = 0
    # Typed so that nothing deep can hide in them.
    stream_options: dict[str, bool] | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    n: Literal[1] = 1


_decode_simple_chat = Decoder(_SimpleChat).decode


def read_body(api: Api, data: bytes, scan_above_bytes: float) -> Body:
    """Raises Refusal. `scan_above_bytes` is the smallest limit on a prompt's tokens."""
    estimate = estimate_json(data)
    if api is CHAT and estimate.ceiling < scan_above_bytes:
        # A chat of plain text that is under every limit, whichever of two equal keys an engine
        # reads, is checked in one pass and not taken apart (benchmarks/cost, 1 KB requests).
        try:
            chat = _decode_simple_chat(data)
        except ValueError:
            pass
        else:
            older, newer = chat.max_tokens, chat.max_completion_tokens
            max_tokens = (older if older > newer else newer) or None
            return Body(data, chat.model, chat.stream, chat.user, max_tokens, estimate)
    return _read_any(api, data, scan_above_bytes)


def _read_any(api: Api, data: bytes, scan_above_bytes: float) -> Body:
    fields, values, prompt = _decode(data)
    _require_prompt(api, values)
    body = Body(
        fields,
        _typed(values, "model", str) or None,
        bool(_typed(values, "stream", bool) and api.output_fields),
        _typed(values, "user", str),
        _max_tokens(api, values),
        prompt.estimate(scan_above_bytes),
    )
    if not _UNUSUAL.isdisjoint(values):
        _read_unusual(body, values)
    if api in (COMPLETIONS, EMBEDDINGS, RERANK):
        _read_batch(api, body, values)
    if api is RESPONSES:
        _make_stateless(fields)
    return body


def cap_output(api: Api, body: Body, cap: int) -> None:
    """Make every engine stop at `cap`, whichever of the fields it reads."""
    fields, own = body.fields, api.output_fields[0]
    for name in api.output_fields:
        if name == own or name in fields:
            asked = loads(fields[name]) if name in fields else None
            if asked is None or not 0 < asked <= cap:
                fields[name] = Raw(b"%d" % cap)
    least = loads(fields["min_tokens"]) if "min_tokens" in fields else None
    if isinstance(least, int) and least > cap:
        fields["min_tokens"] = Raw(b"%d" % cap)
    body.max_tokens = cap


def prompt_text(fields: dict[str, Raw]) -> str:
    """All the text of a body that `read_body` has accepted."""
    prompt = Prompt()
    for name, raw in fields.items():
        if name in _IS_CONVERSATION:
            prompt.add(loads(raw), _may_hold_media(name, fields))
    return prompt.text()


def is_chat(api: Api, body: Body) -> bool:
    """Whether a chat template, applied to `messages`, covers all that an engine may read."""
    fields = body.fields
    return api.shape == "openai" and "messages" in fields and _NOT_CHAT.isdisjoint(fields)


def _may_hold_media(name: str, fields: dict[str, Raw]) -> bool:
    # A reranker's documents may be pictures. A chat's are handed to its template as text.
    return _IS_CONVERSATION[name] and not (name == "documents" and "messages" in fields)


def _decode(data: bytes) -> tuple[dict[str, Raw], dict[str, Any], Prompt]:
    values, prompt = {}, Prompt()
    try:
        fields = split_fields(data)
        if len(fields) > MAX_FIELDS:
            raise invalid(f"The body has {len(fields)} fields, and the limit is {MAX_FIELDS}.")
        for name, raw in fields.items():
            if name in _READ:
                value = values[name] = loads(raw)
                if name in _IS_CONVERSATION:
                    if value is not None:
                        prompt.add(value, _may_hold_media(name, fields))
                    continue
            elif name.casefold() in _READ:
                # Ollama matches keys in any letter case, and would obey what the limits never saw.
                raise invalid(f"Write {quoted(name)} as {name.casefold()!r}.", name.casefold())
            if len(raw) >= 2 * MAX_DEPTH:
                check_depth(loads(raw))
    except RecursionError:
        raise too_deep() from None
    except TypeError:
        raise invalid("The body must be a JSON object.") from None
    except json.JSONDecodeError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from None
    except UnicodeError:
        raise invalid("The body is not valid UTF-8. Send JSON encoded as UTF-8.") from None
    except ValueError:
        raise invalid("The body holds a number with too many digits.") from None
    return fields, values, prompt


def _require_prompt(api: Api, values: dict[str, Any]) -> None:
    for name, types in api.prompts.items():
        if (value := values.get(name)) is None:
            continue
        if type(value) not in types:
            raise invalid(f"'{name}' must be {' or '.join(_TYPE_NAMES[t] for t in types)}.", name)
        if name == "messages" and set(map(type, value)) != {dict}:
            raise invalid("'messages' must be an array of one or more objects.", name)
        return
    name = next(iter(api.prompts))
    raise invalid(f"'{name}' is required.", name)


def _typed(values: dict[str, Any], name: str, kind: type) -> Any:
    value = values.get(name)
    if value is not None and type(value) is not kind:
        raise invalid(f"'{name}' must be {_TYPE_NAMES[kind]}.", name)
    return value


def _whole_number(values: dict[str, Any], name: str) -> int | None:
    value = values.get(name)
    if value is None or type(value) is int:
        return value
    if type(value) is float and value.is_integer():
        return int(value)
    raise invalid(f"'{name}' must be a whole number.", name)


def _max_tokens(api: Api, values: dict[str, Any]) -> int | None:
    most, unbounded = None, False
    for name in api.output_fields:
        if name in values and (asked := _whole_number(values, name)) is not None:
            unbounded |= asked < 0  # llama.cpp's way to say "no limit"
            most = min(max(most or 1, asked), _MOST_TOKENS)
    return None if unbounded else most


def _read_unusual(body: Body, values: dict[str, Any]) -> None:
    for name in _GATEWAY_ONLY:
        body.fields.pop(name, None)
    body.estimate.media += bool(values.get("prompt_embeds"))
    extras = values.get("vllm_xargs")
    if isinstance(extras, dict) and not extras.keys().isdisjoint(_GATEWAY_ONLY):
        del body.fields["vllm_xargs"]
    for name in _CHOICE_FIELDS:
        asked = _whole_number(values, name)
        if asked is not None and not 1 <= asked <= MAX_CHOICES:
            raise invalid(f"'{name}' must be from 1 to {MAX_CHOICES}.", name)
        body.choices = max(body.choices, asked or 1)
    metadata = values.get("metadata")  # where Anthropic's clients name the user
    if not body.user and isinstance(metadata, dict) and isinstance(metadata.get("user_id"), str):
        body.user = metadata["user_id"]


def _read_batch(api: Api, body: Body, values: dict[str, Any]) -> None:
    if api is RERANK:
        batch = values.get("documents", values.get("texts"))
        if not isinstance(batch, list):
            raise invalid("'documents' is required, and must be an array.", "documents")
        # The model reads the query once for each document.
        query, estimate = Prompt(), body.estimate
        query.add(values["query"], True)
        once, repeats = query.estimate(0), max(0, len(batch) - 1)
        estimate.likely += once.likely * repeats
        estimate.frame += once.likely * repeats
        estimate.ceiling += once.ceiling * repeats
    else:
        batch = values.get("prompt" if api is COMPLETIONS else "input")
    if isinstance(batch, list) and batch and not isinstance(batch[0], int):
        body.prompts = len(batch)


def _make_stateless(fields: dict[str, Raw]) -> None:
    """The next turn may reach another replica, so none may be left holding the conversation."""
    for name in ("previous_response_id", "conversation", "background"):
        if name in fields and loads(fields[name]) not in (None, False):
            raise invalid(
                f"'{name}' is not supported, because Backstay stores no responses. "
                "Send the whole input with each request.",
                name,
            )
    fields["store"] = Raw(b"false")
