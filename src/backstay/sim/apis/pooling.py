"""/v1/embeddings and /v1/rerank. Texts that share words get vectors that lie close."""

import base64
import math
import secrets
import struct
import zlib
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta, Struct

from backstay.sim.apis.shape import Json, Shape
from backstay.sim.bodies import Prompts, parse
from backstay.sim.choice import NORMAL_FINISHES
from backstay.sim.dialects.dialect import Dialect
from backstay.sim.engine import Engine
from backstay.sim.job import Job, check_size, prefill_job, tokenize_prompts
from backstay.sim.refusal import Refusal
from backstay.sim.tokenizer import split, utf8

_DIMENSIONS = 128


class _EmbeddingsBody(Struct):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=8192)] | None = None


class _RerankBody(Struct):
    query: str
    documents: list[str]
    model: str | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None


def accept_embeddings(engine: Engine, dialect: Dialect, raw: bytes) -> Shape:
    body = parse(raw, _EmbeddingsBody)
    prompts = tokenize_prompts(body.input)
    return _Embeddings(prefill_job(engine, dialect, body.model, prompts), body, prompts)


def accept_rerank(engine: Engine, dialect: Dialect, raw: bytes) -> Shape:
    body = parse(raw, _RerankBody)
    query = split(body.query)
    check_size(len(body.documents), len(query) * len(body.documents))
    pairs = [query + split(document) for document in body.documents]
    return _Ranking(prefill_job(engine, dialect, body.model, pairs), body)


def _embed(tokens: list[str], dimensions: int = _DIMENSIONS) -> list[float]:
    vector = [0.0] * dimensions
    for token, count in Counter(tokens).items():
        vector[zlib.crc32(utf8(token.strip().lower())) % dimensions] += count
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


def _usage(job: Job) -> Json:
    if any(choice.finish_reason not in NORMAL_FINISHES for choice in job.choices):
        raise Refusal(500, "The request was aborted.")
    return {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}


class _Embeddings(Shape):
    def __init__(self, job: Job, body: _EmbeddingsBody, prompts: list[list[str]]) -> None:
        self.job, self._body, self._prompts = job, body, prompts

    def whole(self) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(prompt)}
            for index, prompt in enumerate(self._prompts)
        ]
        return {"object": "list", "model": self.job.model, "data": data, "usage": _usage(self.job)}

    def _encode(self, prompt: list[str]) -> list[float] | str:
        vector = _embed(prompt, self._body.dimensions or _DIMENSIONS)
        if self._body.encoding_format != "base64":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


class _Ranking(Shape):
    def __init__(self, job: Job, body: _RerankBody) -> None:
        self.job, self._body = job, body

    def whole(self) -> object:
        job, documents = self.job, self._body.documents
        usage, query = _usage(job), _embed(split(self._body.query))
        scores = [
            sum(a * b for a, b in zip(query, _embed(split(document)), strict=True))
            for document in documents
        ]
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self._body.top_n or None]
        if job.dialect.name == "sglang":
            return [{"score": scores[i], "document": documents[i], "index": i} for i in best]
        results: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
        reply = {"model": job.model, "usage": usage, "results": results}
        if job.dialect.name == "llamacpp":
            return {"object": "list", **reply}
        for result in results:
            result["document"] = {"text": documents[result["index"]]}
        return {"id": f"score-{secrets.token_hex(8)}", **reply}
