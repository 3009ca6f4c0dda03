"""/v1/chat/completions."""

from backstay.sim.apis.envelope import Envelope
from backstay.sim.apis.shape import DONE, Json, Shape
from backstay.sim.bodies import ChatBody, ToolSpec, parse
from backstay.sim.choice import Choice, Delta
from backstay.sim.dialects.dialect import Dialect
from backstay.sim.engine import Engine
from backstay.sim.job import Job, chat_job
from backstay.sim.language import Kind, Token
from backstay.sim.refusal import Refusal


def accept(engine: Engine, dialect: Dialect, raw: bytes) -> Shape:
    body = parse(raw, ChatBody)
    if dialect.name == "sglang" and body.stream and body.return_token_ids:
        raise Refusal(
            400, "return_token_ids is not supported with streaming on /v1/chat/completions."
        )
    return _Chat(chat_job(engine, dialect, body), body)


class _Chat(Shape):
    def __init__(self, job: Job, body: ChatBody) -> None:
        self.job = job
        self._body = body
        self._engine = job.dialect.name
        self._envelope = Envelope(job, "chatcmpl-", "chat.completion", "chat.completion.chunk")

    def whole(self) -> Json:
        choices = [
            {
                "index": choice.index,
                "message": self._message(choice),
                "logprobs": self._logprobs(choice.tokens),
                **self._ending(choice),
                **self._envelope.ids(choice.tokens),
            }
            for choice in self.job.choices
        ]
        return self._envelope.whole(choices, **self._envelope.prompt_ids(self.job.choices[0]))

    def opening(self) -> bytes:
        role = {"role": "assistant", "content": None if self._engine == "llamacpp" else ""}
        return b"".join(
            self._envelope.chunk(
                {"index": choice.index, "delta": role, "logprobs": None, "finish_reason": None},
                **self._envelope.prompt_ids(choice),
            )
            for choice in self.job.choices
        )

    def event(self, choice: Choice, delta: Delta) -> bytes:
        tokens = [delta.token] if delta.token else []
        part = {
            "index": choice.index,
            "delta": self._delta(choice, delta),
            "logprobs": self._logprobs(tokens),
            "finish_reason": None,
            **self._envelope.ids(tokens),
        }
        chunk = self._envelope.chunk
        # vLLM puts the finish reason on the last token; the others send it by itself.
        if choice.finish_reason and self._engine == "vllm":
            return chunk(part | self._ending(choice))
        has_news = delta.text or delta.kind is Kind.CALL or self._envelope.has_ids
        events = chunk(part) if has_news else b""
        if choice.finish_reason:
            events += chunk({"index": choice.index, "delta": {}, **self._ending(choice)})
        return events

    def closing(self) -> bytes:
        return self._envelope.closing()

    def terminator(self) -> bytes:
        return DONE

    def _delta(self, choice: Choice, delta: Delta) -> Json:
        if delta.kind is Kind.REASONING:
            return {self.job.dialect.reasoning_key: delta.text}
        if delta.kind is Kind.CALL:
            return {"tool_calls": [{"index": 0, **_call(choice, "")}]}
        if delta.kind is Kind.ARGUMENTS:
            return {"tool_calls": [{"index": 0, "function": {"arguments": delta.text}}]}
        return {"content": delta.text}

    def _message(self, choice: Choice) -> Json:
        content, thought = choice.text(Kind.CONTENT), choice.text(Kind.REASONING)
        message: Json = {"role": "assistant", "content": content}
        if self._engine == "llamacpp":
            message["content"] = self.job.prefix + content
        elif not content and (thought or choice.call_id):
            message["content"] = None
        if thought or self._engine != "llamacpp":
            message[self.job.dialect.reasoning_key] = thought or None
        if choice.call_id:
            message["tool_calls"] = [_call(choice, choice.text(Kind.ARGUMENTS))]
        return message

    def _ending(self, choice: Choice) -> Json:
        ending = self._envelope.ending(choice)
        # vLLM ends a call to a tool that the request named as it ends plain text.
        is_named = isinstance(self._body.tool_choice, ToolSpec)
        if is_named and self._engine == "vllm" and choice.finish_reason == "tool_calls":
            ending["finish_reason"] = "stop"
        return ending

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if not self._body.logprobs:
            return None
        return self._envelope.logprobs(tokens, self._body.top_logprobs or 0)


def _call(choice: Choice, arguments: str) -> Json:
    function = {"name": choice.writer.tool_name, "arguments": arguments}
    return {"id": choice.call_id, "type": "function", "function": function}
