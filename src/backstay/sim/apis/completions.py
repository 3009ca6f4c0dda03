"""/v1/completions."""

from itertools import accumulate

from backstay.sim.apis.envelope import Envelope, rivals
from backstay.sim.apis.shape import DONE, Json, Shape
from backstay.sim.bodies import CompletionBody, parse
from backstay.sim.choice import Choice, Delta
from backstay.sim.dialects.dialect import Dialect
from backstay.sim.engine import Engine
from backstay.sim.job import Job, completion_job
from backstay.sim.language import Kind, Token


def accept(engine: Engine, dialect: Dialect, raw: bytes) -> Shape:
    body = parse(raw, CompletionBody)
    return _Completion(completion_job(engine, dialect, body), body.logprobs)


class _Completion(Shape):
    def __init__(self, job: Job, top_logprobs: int | None) -> None:
        self.job = job
        self._top_logprobs = top_logprobs
        self._envelope = Envelope(job, "cmpl-", "text_completion", "text_completion")
        self._offsets = [0] * len(job.choices)

    def whole(self) -> Json:
        return self._envelope.whole(
            [
                self._part(choice, choice.text(Kind.CONTENT), choice.tokens)
                | self._envelope.prompt_ids(choice)
                for choice in self.job.choices
            ]
        )

    def event(self, choice: Choice, delta: Delta) -> bytes:
        part = self._part(choice, delta.text, [delta.token] if delta.token else [])
        if len(choice.tokens) == 1:
            part |= self._envelope.prompt_ids(choice)
        return self._envelope.chunk(part)

    def closing(self) -> bytes:
        return self._envelope.closing()

    def terminator(self) -> bytes:
        return DONE

    def _part(self, choice: Choice, text: str, tokens: list[Token]) -> Json:
        return {
            "index": choice.index,
            "text": text,
            "logprobs": self._logprobs(choice, tokens),
            **self._envelope.ending(choice),
            **self._envelope.ids(tokens),
        }

    def _logprobs(self, choice: Choice, tokens: list[Token]) -> Json | None:
        top = self._top_logprobs
        if top is None:
            return None
        if self.job.dialect.name == "llamacpp":
            return self._envelope.logprobs(tokens, top)
        lengths = (len(token.text) for token in tokens)
        *offsets, end = accumulate(lengths, initial=self._offsets[choice.index])
        self._offsets[choice.index] = end
        return {
            "text_offset": offsets,
            "token_logprobs": [token.logprob for token in tokens],
            "tokens": [token.text for token in tokens],
            "top_logprobs": [dict(rivals(token, top)) for token in tokens],
        }
