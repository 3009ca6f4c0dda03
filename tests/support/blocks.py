"""Reads a Messages or Responses stream strictly: every event in its place, every total right."""

import json

from tests.support.judge import Heard

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
_FIELDS = {
    "text": "text",
    "message": "text",
    "thinking": "reasoning",
    "reasoning": "reasoning",
    "tool_use": "arguments",
    "function_call": "arguments",
}


def request(path, text="Hello", limit=500, **fields):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": limit, "stream": True, **fields}
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": limit, "stream": True, **fields}


def hear(path, stream):
    """Usage is given in a chat's terms."""
    events = [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]
    names = [line[7:] for line in stream.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in events]
    heard = Heard()
    blocks = (_hear_response if path == RESPONSES else _hear_message)(events, heard)
    for kind, text in blocks:
        setattr(heard, _FIELDS[kind], getattr(heard, _FIELDS[kind]) + text)
    assert len(blocks) == len({kind for kind, _ in blocks}), "a block was split at the seam"
    if names and names[-1] == "error":
        heard.error = events[-1]["error"]["message"]
    return heard


def _hear_message(events, heard):
    blocks, unclosed, usage = [], set(), {}
    for event in events:
        match event["type"]:
            case "message_start":
                heard.roles += 1
                heard.ids.add(event["message"]["id"])
                usage = event["message"]["usage"]
            case "content_block_start":
                assert event["index"] == len(blocks)
                unclosed.add(len(blocks))
                blocks.append([event["content_block"]["type"], ""])
            case "content_block_delta":
                assert event["index"] in unclosed
                parts = [
                    event["delta"].get(key, "") for key in ("text", "thinking", "partial_json")
                ]
                blocks[event["index"]][1] += "".join(parts)
            case "content_block_stop":
                unclosed.remove(event["index"])
            case "message_delta":
                assert not unclosed and events[-1]["type"] == "message_stop"
                heard.finishes.append(event["delta"]["stop_reason"])
                usage |= event["usage"]
                heard.usage = _usage(usage)
    return blocks


def _hear_response(events, heard):
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert numbers == list(range(len(events))) or "sequence_number" not in events[0]
    blocks, done = {}, {}
    for event in events:
        name, item = event["type"], event.get("item", {})
        key = event.get("item_id", item.get("id"))
        if name == "response.output_item.added":
            blocks[key] = [item["type"], ""]
        if key is not None:
            assert key not in done
            assert event.get("output_index") in (None, list(blocks).index(key))
        if name.endswith(".delta"):
            blocks[key][1] += event["delta"]
        elif name.endswith(".done"):
            assert _text(item or event.get("part", event)) == blocks[key][1]
            done |= {key: item} if item else {}
        elif response := event.get("response"):
            heard.ids.add(response["id"])
            heard.roles += name == "response.created"
            if name in ("response.completed", "response.incomplete"):
                assert done.keys() == blocks.keys()
                output = [[each["type"], _text(each)] for each in response["output"]]
                assert output == list(blocks.values())
                heard.finishes.append(response["status"])
                heard.usage = _usage(response["usage"])
    return list(blocks.values())


def _text(holder):
    parts = holder.get("content") or [holder]
    return "".join(part.get("text", part.get("arguments", "")) for part in parts)


def _usage(usage):
    # llama.cpp leaves out `message_start` if its first token is part of a character.
    prompt = usage.get("input_tokens", 0) + usage.get("cache_read_input_tokens", 0)
    return {"prompt_tokens": prompt, "completion_tokens": usage["output_tokens"]}
