"""The small request that shows whether a replica makes tokens, and how quickly."""

from backstay.engines.dialect import Reply
from backstay.gateway.fleet import Link
from backstay.wire.apis import CHAT, COMPLETIONS
from backstay.wire.lenient import dumps

_PROMPT = "Count to fifty: 1, 2, 3,"


async def probe(link: Link, model: str, tokens: int) -> Reply:
    """Raises OSError. The caller bounds the wait."""
    api, body = COMPLETIONS, {"model": model, "max_tokens": tokens, "prompt": _PROMPT}
    if link.engine in ("openai", "ollama"):
        api, body["messages"] = CHAT, [{"role": "user", "content": body.pop("prompt")}]
    else:
        body["ignore_eos"] = True
    return await link.pool.fetch(api.path.decode(), dumps(body))
