"""What chat and completions wrap their choices in: the id, usage, timings and stream's end."""

import secrets
import time

from backstay.sim.apis.shape import DONE, Json, data_event
from backstay.sim.bodies import StreamOptions
from backstay.sim.choice import Choice
from backstay.sim.job import Job
from backstay.sim.language import Token
from backstay.sim.tokenizer import token_id, token_ids, utf8


class Envelope:
    def __init__(self, job: Job, id_prefix: str, whole_object: str, chunk_object: str) -> None:
        self._job = job
        self._engine = job.dialect.name
        self._options = job.body.stream_options or StreamOptions()
        prefix = "" if self._engine == "sglang" else id_prefix
        self._head: Json = {
            "id": prefix + secrets.token_hex(16),
            "object": chunk_object if job.body.stream else whole_object,
            "created": int(job.received_at),
            "model": job.model,
        }
        if self._engine == "llamacpp":
            self._head["system_fingerprint"] = job.dialect.version

    def whole(self, choices: list[Json], **extra: object) -> Json:
        return {**self._head, "choices": choices, "usage": self._usage(), **self._timings()} | extra

    def chunk(self, choice: Json, **extra: object) -> bytes:
        chunk = {**self._head, "choices": [choice], **extra}
        options = self._options
        if self._engine == "llamacpp":
            if choice["finish_reason"] and not options.include_usage:
                chunk |= self._timings()
        elif options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return data_event(chunk)

    def closing(self) -> bytes:
        return (data_event(self.whole([])) if self._options.include_usage else b"") + DONE

    def ending(self, choice: Choice) -> Json:
        """A choice's finish reason, and the stop string behind it where the engine tells."""
        ending: Json = {"finish_reason": choice.finish_reason}
        if choice.finish_reason and self._engine != "llamacpp":
            key = "stop_reason" if self._engine == "vllm" else "matched_stop"
            ending[key] = choice.stop_string
        return ending

    def ids(self, tokens: list[Token]) -> Json:
        return {"token_ids": [token_id(token.text) for token in tokens]} if self.has_ids else {}

    def prompt_ids(self, choice: Choice) -> Json:
        if not self.has_ids:
            return {}
        return {"prompt_token_ids": token_ids(choice.sequence.tokens[: choice.prompt_tokens])}

    @property
    def has_ids(self) -> bool:
        return bool(self._job.body.return_token_ids) and self._engine != "llamacpp"

    def logprobs(self, tokens: list[Token], top: int) -> Json:
        return {
            "content": [
                self._logprob(token.text, token.logprob)
                | {"top_logprobs": [self._logprob(*rival) for rival in rivals(token, top)]}
                for token in tokens
            ]
        }

    def _logprob(self, text: str, logprob: float | None) -> Json:
        entry = {"token": text, "logprob": logprob, "bytes": list(utf8(text))}
        return {"id": token_id(text), **entry} if self._engine == "llamacpp" else entry

    def _usage(self) -> Json:
        job = self._job
        return {
            "prompt_tokens": job.prompt_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "completion_tokens": job.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }

    def _timings(self) -> Json:
        if self._engine != "llamacpp":
            return {}
        job, now = self._job, time.time()
        first_token_at = job.first_token_at or now
        timings: Json = {"cache_n": job.cached_tokens}
        for phase, tokens, elapsed_s in (
            ("prompt", job.prompt_tokens - job.cached_tokens, first_token_at - job.received_at),
            ("predicted", job.completion_tokens, now - first_token_at),
        ):
            timings[f"{phase}_n"] = tokens
            timings[f"{phase}_ms"] = elapsed_s * 1000
            timings[f"{phase}_per_token_ms"] = elapsed_s * 1000 / max(tokens, 1)
            timings[f"{phase}_per_second"] = tokens / max(elapsed_s, 1e-6)
        return {"timings": timings}


def rivals(token: Token, top: int) -> tuple[tuple[str, float | None], ...]:
    """The likeliest tokens at this place. A forced token has only itself."""
    return (token.top or ((token.text, token.logprob),))[:top]
